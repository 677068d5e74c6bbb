"""What faults are written with: a sample of the failing output, and edits that several share."""

from numtoolkit._hypotheses.hypothesis import Family, Hypothesis, Proposals, as_written, at, fault
from numtoolkit._hypotheses.sample import Sample

__all__ = ["Family", "Hypothesis", "Proposals", "Sample", "as_written", "at", "fault"]
