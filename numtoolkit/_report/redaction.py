"""Take the tensor values out of a finding's sentences."""

import re
from dataclasses import replace

from numtoolkit._faults import FAULTS
from numtoolkit._results.investigation import Investigation

_QUOTING = [cause for cause, fault in FAULTS.items() if fault.quotes_values]
_INDEX_OR_VALUE = re.compile(
    r"(\([\d, ]+\))|(?<= )-?\d+(?:\.\d+)?(?:e[+-]\d+)?(?=[,.;)]+(?: |$)|$)"
)


def without_values(finding: Investigation) -> Investigation:
    def clean(text: str, cause: str | None = None) -> str:
        if cause not in _QUOTING and not any(name in text for name in _QUOTING):
            return text
        return _INDEX_OR_VALUE.sub(lambda found: found[1] or "(a value left out)", text)

    return replace(
        finding,
        detail=clean(finding.detail, finding.cause),
        evidence=clean(finding.evidence, finding.cause),
        alternatives=tuple(
            replace(a, detail=clean(a.detail, a.cause)) for a in finding.alternatives
        ),
        observations=tuple(map(clean, finding.observations)),
    )
