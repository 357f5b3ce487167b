"""Turns a model into a `Graph`.

A `LazyTensor` has a *geometry* (shape and strides) and no memory, and its `Recorder` turns each op
on it into a pure node. In a trace, each real tensor is replaced by such a *stand-in*, and each
value that Python reads gets a *guard*, which later calls check.
"""
