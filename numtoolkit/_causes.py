"""The name of every cause, in the order of the search: quick ones first.

Each has a file of that name in `_faults`.
"""

CAUSES = (
    *("nan_dropped", "nan_from_mask", "tie_order", "runner_up", "overflow_policy", "stray_write"),
    *("serial_sum", "rounding_mode", "flush_to_zero", "double_rounding", "intermediate_overflow"),
    *("wrong_scale", "approximate_function", "unwritten_output", "dropped_elements"),
    *("bad_identity", "unstable_formula", "narrow_intermediate", "narrow_accumulator"),
    *("extra_elements", "wrong_axis", "wrong_format", "wrong_layout"),
)

# Those that are looked for in a function. Each has a file of that name in `_faults/programs`.
PROGRAM_CAUSES = (
    *("missing_step", "wrong_step", "wrong_mask", "missing_rescale", "wrong_scale", "wrong_layout"),
    *("wrong_axis", "wrong_format", "dropped_elements", "extra_elements", "bad_identity"),
    *("nan_from_mask", "unwritten_output", "intermediate_overflow", "rounding_mode"),
    *("narrow_intermediate", "narrow_accumulator", "unstable_formula", "approximate_function"),
)
ALL_CAUSES = frozenset((*CAUSES, *PROGRAM_CAUSES))
