"""A Program as a folder of plain files. docs/formats.md describes them."""
