"""Turns a graph into MLIR.

`passes/` rewrite the whole graph. Then each op is *expanded*: a *rule* of ours or a decomposition
of PyTorch's is traced in its place, down to ops that `printer` can write in the torch dialect.
"""
