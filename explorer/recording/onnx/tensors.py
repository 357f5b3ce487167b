"""ONNX's element types and tensors as PyTorch's, and back."""

from __future__ import annotations

from typing import Any

import numpy
import onnx
import torch

from explorer.errors import ExplorerError

_CODES = onnx.TensorProto.DataType
# The types that PyTorch's ops compute with. It can only store the others in `_DTYPES`.
COMPUTABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_DTYPES = {
    code: getattr(torch, name)
    for code in _CODES.values()[1:]
    if (name := onnx.helper.tensor_dtype_to_np_dtype(code).name).startswith(("float8", "complex"))
    or name in ("uint16", "uint32", "uint64", *(str(x).removeprefix("torch.") for x in COMPUTABLE))
}
_CODE_OF = {dtype: code for code, dtype in _DTYPES.items()}
_BITS = {1: torch.uint8, 2: torch.int16}


def type_name(code: int) -> str:
    return _CODES.Name(code).lower() if code in _CODES.values() else f"number {code}"


def has_dtype(code: int) -> bool:
    return code in _DTYPES


def dtype_of(code: int) -> torch.dtype:
    if code not in _DTYPES:
        raise ExplorerError(
            f"ONNX's type {type_name(code)} is not supported, because PyTorch has no tensors of "
            "it. Export the model with another type."
        )
    return _DTYPES[code]


def code_of(dtype: torch.dtype) -> int:
    return _CODE_OF[dtype]


def from_numpy(array: Any) -> torch.Tensor:
    """Returns a contiguous copy. NumPy's bfloat16 and float8 are extensions that PyTorch lacks."""
    array = numpy.array(array, order="C")
    if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
        return torch.from_numpy(array)
    dtype = dtype_of(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def to_numpy(tensor: torch.Tensor) -> numpy.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code_of(tensor.dtype))
    tensor = tensor.detach().contiguous()
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(_BITS[dtype.itemsize]).numpy().view(dtype)


def from_proto(tensor: Any, widen: bool = False) -> torch.Tensor:
    """Reads a TensorProto or a sparse one. With `widen`, types of under 8 bits are unpacked."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = from_proto(tensor.values), from_proto(tensor.indices)
        dense = values.new_zeros(tuple(tensor.dims))
        (dense.view(-1) if indices.dim() == 1 else dense)[(*torch.atleast_2d(indices.t()),)] = (
            values
        )
        return dense
    array = onnx.numpy_helper.to_array(tensor)
    if widen and not has_dtype(tensor.data_type) and array.itemsize == 1:
        return from_numpy(array.astype("int8" if "int" in array.dtype.name else "float32"))
    dtype_of(tensor.data_type)
    return from_numpy(array)
