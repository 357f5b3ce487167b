"""The Python objects that a model can reach: saving, comparing, restoring and copying them."""

from explorer.recording.state.copies import private_copy
from explorer.recording.state.snapshot import Snapshot, StateChange

__all__ = ["Snapshot", "StateChange", "private_copy"]
