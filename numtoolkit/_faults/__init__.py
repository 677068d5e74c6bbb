"""The faults, one file each. A fault edits nodes, and names no op."""

from importlib import import_module

from numtoolkit._causes import CAUSES
from numtoolkit._hypotheses.hypothesis import Fault

_DEFINED = (one for cause in CAUSES for one in vars(import_module(f"{__name__}.{cause}")).values())
FAULTS = {one.cause: one for one in _DEFINED if isinstance(one, Fault)}
