"""GPUs' matrix units as data, one row each. `block_sums.py` is the model that reads them.

The figures are from the models of Khattak and Mikaitis (doi 10.1145/3830409) and of Xie, Wang, Yang
and Yang (arXiv 2511.10909).
"""

import re
from dataclasses import dataclass
from typing import Literal

from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import FLOAT16, FLOAT32, TF32, Format
from numtoolkit._wording import listing


@dataclass(frozen=True)
class GpuFamily:
    """GPUs whose matrix units are the same."""

    name: str
    instructions: tuple[str, ...]  # the newest first
    members: tuple[str, ...]
    unit_name: str = "tensor core"


VOLTA = GpuFamily("Volta", ("mma.sync",), ("V100", "V100S", "sm_70"))
AMPERE = GpuFamily(
    "Ampere",
    ("mma.sync",),
    ("A100", "A800", "A30", "A2", "A10", "A10G", "A40", "RTX 3090", "sm_80", "sm_86"),
)
ADA = GpuFamily("Ada", ("mma.sync",), ("L4", "L40", "L40S", "RTX 4090", "sm_89"))
HOPPER = GpuFamily(
    "Hopper", ("wgmma", "mma.sync"), ("H100", "H200", "GH200", "H800", "H20", "sm_90", "sm_90a")
)
BLACKWELL = GpuFamily("Blackwell", ("tcgen05", "mma.sync"), ("B200", "GB200", "sm_100", "sm_100a"))
RTX_BLACKWELL = GpuFamily(
    "RTX Blackwell", ("mma.sync",), ("RTX 5090", "RTX PRO", "sm_120", "sm_120a")
)
CDNA2 = GpuFamily("CDNA2", ("mfma",), ("MI210", "MI250", "MI250X", "gfx90a"), "matrix core")
CDNA3 = GpuFamily(
    "CDNA3", ("mfma",), ("MI300", "MI300A", "MI300X", "MI325X", "gfx942"), "matrix core"
)
FAMILIES = (VOLTA, AMPERE, ADA, HOPPER, BLACKWELL, RTX_BLACKWELL, CDNA2, CDNA3)

Rule = Literal["fused", "interleaved", "grouped", "pairwise", "total_last", "even_and_odd"]


@dataclass(frozen=True)
class Unit:
    """One way of adding a block of products to a running total."""

    families: tuple[GpuFamily, ...]
    operands: tuple[str, ...]  # the formats that it takes
    block: int  # products added at a time
    fraction_bits: int  # kept of each term, below the largest term's leading bit
    confirmed: bool  # whether results recorded on such a GPU have been replayed in every bit
    rule: Rule = "fused"
    instruction: str | None = None  # None if all of a family's instructions agree
    floors: tuple[int, int] | None = None  # least exponents of a float32 and a float16 block

    @property
    def precision(self) -> int:
        """The significant bits of a float32 total that outlive a block."""
        return min(self.fraction_bits + 1, FLOAT32.precision)

    @property
    def is_narrow(self) -> bool:
        return self.precision < FLOAT32.precision

    def takes(self, left: Format, right: Format) -> bool:
        """The two float8 types may be mixed, but no wider ones."""
        matched = left == right or left.dtype.itemsize == right.dtype.itemsize == 1
        return matched and left.name in self.operands and right.name in self.operands

    def accumulators(self, operand: Format) -> tuple[Format, ...]:
        has_both = self.floors is not None and FLOAT16.holds(operand)
        return (FLOAT32, FLOAT16) if has_both else (FLOAT32,)


_HALVES = ("float16", "bfloat16")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")

# Where two rows give the same bits, a finding names the earlier first.
UNITS = (
    Unit((HOPPER, BLACKWELL), _HALVES, 16, 25, True, floors=(-133, -21)),
    Unit((HOPPER, BLACKWELL), ("tf32",), 8, 25, True, floors=(-133, -21)),
    Unit((HOPPER,), _FLOAT8, 32, 13, True, instruction="wgmma", floors=(-133, -21)),
    Unit((HOPPER, BLACKWELL), _FLOAT8, 32, 25, True, "interleaved", "mma.sync", (-133, -21)),
    Unit((AMPERE, ADA), _HALVES, 8, 24, True, floors=(-132, -20)),
    Unit((AMPERE, ADA), ("tf32",), 4, 24, True, floors=(-132, -20)),
    Unit((ADA,), _FLOAT8, 16, 13, True, floors=(-132, -20)),
    Unit((VOLTA,), ("float16",), 4, 23, True, floors=(-126, -19)),
    Unit((BLACKWELL,), _FLOAT8, 32, 25, False, instruction="tcgen05", floors=(-133, -21)),
    Unit((RTX_BLACKWELL,), _HALVES, 16, 25, False, floors=(-133, -21)),
    Unit((RTX_BLACKWELL,), ("tf32",), 8, 25, False, floors=(-133, -21)),
    Unit((RTX_BLACKWELL,), _FLOAT8, 32, 25, False, floors=(-133, -21)),
    Unit((BLACKWELL,), ("float4_e2m1fn",), 64, 35, False, "grouped", "tcgen05"),
    Unit((RTX_BLACKWELL,), ("float4_e2m1fn",), 64, 35, False, "grouped"),
    Unit((CDNA2,), _HALVES, 4, 23, False, "pairwise"),
    Unit((CDNA3,), _HALVES, 8, 24, False, "total_last"),
    Unit((CDNA3,), ("tf32",), 4, 24, False, "total_last"),
    Unit((CDNA3,), _FNUZ, 16, 24, False, "even_and_odd"),
)


def operand_format(stored: Format) -> Format:
    return TF32 if stored is FLOAT32 else stored


def _words(name: str) -> str:
    """Lower case between spaces, without the separator in "sm_90" or "RTX 4090"."""
    joined = re.sub(r"\b(sm|rtx|cdna|mi)[\s_-]+(?=\d)", r"\1", name.lower())
    return f" {' '.join(re.findall(r'[a-z0-9]+', joined))} "


def family_of(gpu: object) -> GpuFamily:
    """From a family's name, a member's, or a device's as its driver gives it."""
    spelled = _words(gpu) if isinstance(gpu, str) else ""
    # Members come first: an "RTX PRO 6000 Blackwell" is not a B200.
    by_member = [f for f in FAMILIES if any(_words(member) in spelled for member in f.members)]
    by_name = [f for f in FAMILIES if _words(f.name) in spelled]
    if len(by_member) > 1:
        raise InputError(f"gpu={gpu!r} names {listing([f.name for f in by_member])}. Give one GPU.")
    if by_member or by_name:
        return by_member[0] if by_member else max(by_name, key=lambda family: len(family.name))
    choices = "; ".join(f"{f.name} ({', '.join(f.members[:3])})" for f in FAMILIES)
    raise InputError(f"Unknown GPU {gpu!r}. Name one of these families, or a member: {choices}.")


def unit_of(family: GpuFamily, left: Format, right: Format, instruction: str | None) -> Unit:
    """The unit that multiplies these formats. The instruction defaults to the family's newest."""
    if instruction is not None and instruction not in family.instructions:
        raise unknown(f"{family.name} instruction", instruction, family.instructions)
    wanted = instruction or family.instructions[0]
    own = [u for u in UNITS if family in u.families and u.instruction in (None, wanted)]
    for unit in own:
        if unit.takes(left, right):
            return unit
    taken = ", ".join(name for unit in own for name in unit.operands)
    others = [f.name for f in FAMILIES if any(f in u.families for u in units_for(left, right))]
    raise InputError(
        f"No model of {family.name}'s {wanted} multiplies {left} by {right}. Give both operands "
        f"one of these types: {taken.replace('tf32', 'float32 (read as TF32)')}."
        + (f" These operands suit {listing(others)}." if others else "")
    )


def units_for(left: Format, right: Format) -> list[Unit]:
    return [unit for unit in UNITS if unit.takes(left, right)]
