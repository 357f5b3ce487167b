"""The JSON that each view shows, computed from a `ViewState`."""
