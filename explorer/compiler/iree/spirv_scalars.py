"""Keeps i64 out of vectors, for a device on which IREE has to compute it in pairs of i32."""

from __future__ import annotations

import re

PHASE = "executable-configurations"  # each kernel has been given a pipeline, and is yet to take it

_FUNCTION = re.compile(r"^( *)func\.func .*\n(?:\1.*\n)*?\1\}", re.M)
_VECTORIZED = re.compile(r"^(#translation\w*) = (.*)BaseVectorize(.*)$", re.M)
_REDUCES = re.compile(r'"reduction"|linalg\.(?!generic|index|yield|fill)')


def unvectorized(mlir: str) -> str:
    """Only elementwise kernels change: their tiles mean the same to either pipeline."""
    aliases = {
        found[1]: "{}BaseDistribute{}".format(*found.groups()[1:])
        for found in _VECTORIZED.finditer(mlir)
    }

    def kernel(found: re.Match[str]) -> str:
        if "i64" not in found[0] or _REDUCES.search(found[0]):
            return found[0]
        text = re.sub(r"#translation\w*", lambda alias: aliases.get(alias[0], alias[0]), found[0])
        return text.replace("BaseVectorize", "BaseDistribute")

    return _FUNCTION.sub(kernel, mlir)
