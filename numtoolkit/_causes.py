"""The name of every cause. Each is a file in `_faults`, which need not be imported to list it."""

import pkgutil
from pathlib import Path

CAUSES = tuple(one.name for one in pkgutil.iter_modules([str(Path(__file__).with_name("_faults"))]))
