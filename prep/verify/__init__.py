"""Checking a finished output: against its manifest, against itself, and against its source.

A hash shows that a file is as it was written. The other checks show that it was written right.
"""

from prep.verify.findings import Findings
from prep.verify.steps import verify

__all__ = ["Findings", "verify"]
