"""What faults are written with: a sample of the failing output, and edits that several share."""

from numtoolkit._hypotheses.hypothesis import Family, Hypothesis, Proposals, at, fault
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import as_written

__all__ = ["Family", "Hypothesis", "Proposals", "Sample", "as_written", "at", "fault"]
