"""The name of every cause, in the order of the search: quick ones first.

Each has a file of that name in `_faults`.
"""

CAUSES = (
    *("missing_step", "wrong_step", "wrong_mask", "missing_rescale"),
    *("nan_dropped", "nan_from_mask", "tie_order", "runner_up", "overflow_policy", "stray_write"),
    *("serial_sum", "rounding_mode", "flush_to_zero", "double_rounding", "intermediate_overflow"),
    *("wrong_scale", "approximate_function", "unwritten_output", "dropped_elements"),
    *("bad_identity", "unstable_formula", "narrow_intermediate", "narrow_accumulator"),
    *("extra_elements", "wrong_axis", "wrong_format", "wrong_layout"),
)
