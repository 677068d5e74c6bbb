"""The faults, one file each. A fault edits nodes, and names no op."""

from importlib import import_module

from numtoolkit._causes import CAUSES
from numtoolkit._hypotheses.hypothesis import Fault

FAULTS: dict[str, Fault] = {cause: import_module(f"{__name__}.{cause}").FAULT for cause in CAUSES}
