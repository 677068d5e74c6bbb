"""The faults of programs, one file each. A fault changes stages, and names no op."""

from importlib import import_module

from numtoolkit._causes import PROGRAM_CAUSES
from numtoolkit._hypotheses.programs.change import ProgramFault

PROGRAM_FAULTS: dict[str, ProgramFault] = {
    cause: import_module(f"{__name__}.{cause}").FAULT for cause in PROGRAM_CAUSES
}
