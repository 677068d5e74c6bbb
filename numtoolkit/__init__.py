"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which."""

from numtoolkit._errors import InputError

__all__ = ["InputError"]
