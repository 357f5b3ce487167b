"""A Program as a folder of plain files. docs/formats.md describes them."""

from explorer.api.saved.reading import load
from explorer.api.saved.writing import save

__all__ = ["load", "save"]
