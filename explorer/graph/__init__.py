"""The data model that every other folder shares: ops, values, debug handles and sources."""

from explorer.graph.linked_text import LinkedText
from explorer.graph.model import (
    Condition,
    Graph,
    Kind,
    Op,
    Tier,
    Value,
    exact,
    fingerprint,
    leaves,
    map_arguments,
    map_leaves,
    signature,
)
from explorer.graph.source import Frame, Phase, Scope, Source
from explorer.graph.types import Dim, Sizes, TensorType, dtype_name, is_symbolic, resolve

__all__ = [
    "Condition",
    "Dim",
    "Frame",
    "Graph",
    "Kind",
    "LinkedText",
    "Op",
    "Phase",
    "Scope",
    "Sizes",
    "Source",
    "TensorType",
    "Tier",
    "Value",
    "dtype_name",
    "exact",
    "fingerprint",
    "is_symbolic",
    "leaves",
    "map_arguments",
    "map_leaves",
    "resolve",
    "signature",
]
