"""Exports three functions with real JAX into a folder: python jax_models.py FOLDER"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy


def mlp(x, w):
    with jax.named_scope("hidden"):
        x = jax.nn.relu(x @ w)
    with jax.named_scope("head"):
        return jnp.tanh(x @ w.T)


def scan(x, w):
    def step(state, row):
        return jnp.tanh(state @ w + row), state.sum()

    return jax.lax.scan(step, x[0], x)


def while_loop(x, w):
    def grow(v):
        return v * 2 + jnp.abs(jnp.tanh(w[0]))

    return jax.lax.while_loop(lambda v: v.sum() < 500, grow, jnp.abs(x))


random = numpy.random.default_rng(0)
inputs = [random.normal(size=shape).astype("float32") for shape in ((3, 4), (4, 4))]
for function in (mlp, scan, while_loop):
    exported = jax.export.export(jax.jit(function))(*inputs)
    path = Path(sys.argv[1], function.__name__)
    path.with_suffix(".mlir").write_text(exported.mlir_module())
    path.with_suffix(".mlirbc").write_bytes(exported.mlir_module_serialized)
    numpy.savez(path, *inputs, *jax.tree.leaves(function(*inputs)))
