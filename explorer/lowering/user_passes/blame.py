"""Turns an error in a user's pass into one that names the pass and the user's line."""

from __future__ import annotations

import traceback

from explorer.errors import ExplorerError, PassError
from explorer.graph import Source
from explorer.recording.provenance import frame_at, is_hidden_file


def pass_error(subject: str, error: Exception, context: str = "") -> PassError:
    steps = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    own = (x for x in steps if not is_hidden_file(x[0].co_filename))
    line = Source(tuple(frame_at(code.co_filename, code, number) for code, number in own)).excerpt()
    verb = "failed" if isinstance(error, ExplorerError) else f"raised {type(error).__name__}"
    sentence = f"{subject} {verb}: {str(error).rstrip('.')}."
    return PassError("\n".join(filter(None, (sentence, line, context))))
