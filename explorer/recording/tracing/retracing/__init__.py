"""Finds out whether a graph also stands for the calls after the one that it was recorded from.

When a call leaves Python state behind, the model is traced on from that state. Each further call
must compute what the graph would, until the state has settled. What never settles, such as a
counter, is replaced by an `Unknown`, to see whether anything depends on it.
"""

from explorer.recording.tracing.retracing.retracer import Retracer
from explorer.recording.tracing.retracing.verdict import Verdict, judge

__all__ = ["Retracer", "Verdict", "judge"]
