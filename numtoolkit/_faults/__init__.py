"""The faults, one file each, listed in the order of the search: quick ones first.

A fault changes a step, and names no op.
"""

from numtoolkit._faults import (
    approximate_function,
    bad_identity,
    double_rounding,
    dropped_elements,
    extra_elements,
    flush_to_zero,
    intermediate_overflow,
    nan_dropped,
    nan_from_mask,
    narrow_accumulator,
    narrow_intermediate,
    overflow_policy,
    rounding_mode,
    runner_up,
    serial_sum,
    stray_write,
    tie_order,
    unstable_formula,
    unwritten_output,
    wrong_axis,
    wrong_format,
    wrong_layout,
    wrong_scale,
)

_MODULES = (
    *(nan_dropped, nan_from_mask, tie_order, runner_up, overflow_policy, stray_write, serial_sum),
    *(rounding_mode, flush_to_zero, double_rounding, intermediate_overflow, wrong_scale),
    *(approximate_function, unwritten_output, dropped_elements, bad_identity, unstable_formula),
    *(narrow_intermediate, narrow_accumulator, extra_elements, wrong_axis, wrong_format),
    wrong_layout,
)
FAULTS = {module.FAULT.cause: module.FAULT for module in _MODULES}
