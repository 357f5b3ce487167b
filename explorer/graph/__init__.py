"""The data model that every other folder shares: ops, values, debug handles and sources."""

# ruff: noqa: F401
from explorer.graph.linked_text import LinkedText
from explorer.graph.model import (
    Block,
    Condition,
    Graph,
    Kind,
    Op,
    Tier,
    Value,
    fingerprint,
    signature,
)
from explorer.graph.nests import exact, leaves, map_arguments, map_leaves, swap_leaves
from explorer.graph.source import Argument, Frame, Phase, Scope, Source
from explorer.graph.types import Dim, Sizes, TensorType, dtype_name, is_symbolic, resolve
