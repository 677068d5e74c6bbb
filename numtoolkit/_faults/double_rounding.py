"""The kernel converts its result through a third type."""

from numtoolkit._floats.formats import FORMATS
from numtoolkit._hypotheses import Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import rounded_to
from numtoolkit._hypotheses.precision import is_conversion


@fault("imprecise", "Convert in one step, or round to odd on the way through the third type.")
def double_rounding(sample: Sample) -> Proposals:
    converts, output = is_conversion(sample.problem), sample.format
    ends = {output, *(tensor.format for tensor in sample.tensors)}
    for rank, fmt in enumerate(FORMATS.values() if sample.rows else ()):
        is_byte = fmt.dtype.itemsize == 1  # so coarse that it would explain any zero
        if fmt.is_integer or fmt in ends or not fmt.has_zero or (is_byte and sample.variety <= 2):
            continue
        # After arithmetic, a detour that is coarser than the output is a narrow step instead.
        if converts or fmt.precision > output.precision:
            prior = (8 if is_byte else 3) + rank / 8
            detail = f"the result is rounded to {fmt} and then again to {output}"
            yield at([sample.root], rounded_to(fmt), detail, prior)
            if converts and not is_byte:
                detail = f"the result is truncated to {fmt} on its way to {output}"
                yield at([sample.root], rounded_to(fmt, "toward_zero"), detail, prior + 3)
