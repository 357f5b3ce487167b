"""The Python objects that a model can reach: saving, comparing, restoring and copying them."""

from explorer.recording.state.copies import private_copy
from explorer.recording.state.snapshot import Change, Snapshot

__all__ = ["Change", "Snapshot", "private_copy"]
