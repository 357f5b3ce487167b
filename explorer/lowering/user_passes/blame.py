"""Turns an error in a user's pass into one that names the pass and the user's line."""

from __future__ import annotations

from explorer.errors import ExplorerError, PassError
from explorer.recording.provenance import raised_at


def pass_error(subject: str, error: Exception, context: str = "") -> PassError:
    line = raised_at(error).excerpt()
    verb = "failed" if isinstance(error, ExplorerError) else f"raised {type(error).__name__}"
    sentence = f"{subject} {verb}: {str(error).rstrip('.')}."
    return PassError("\n".join(filter(None, (sentence, line, context))))
