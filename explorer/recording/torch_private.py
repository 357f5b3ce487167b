"""Every use of PyTorch's private interfaces. Each assumption has a test."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch._lazy
from torch import _prims_common
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch, _pytree
from torch.utils._sympy import functions as _size_functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["HigherOrderOperator", "OpOverload", "ShapeEnv"]

_C: Any = torch._C
_Key = _C.DispatchKey

# Operators and their schemas


def schema(op: OpOverload) -> Any:
    return op._schema


def op_name(op: OpOverload) -> str:
    """Returns a name such as "aten.add.Tensor", or "aten.relu" for a default overload."""
    return op.name().replace("::", ".")


def find_op(name: str) -> OpOverload | None:
    namespace, packet, *overload = name.split(".")
    found = getattr(getattr(torch.ops, namespace), packet, None)
    return getattr(found, overload[0] if overload else "default", None)


def overloads(namespace: str, name: str) -> list[OpOverload]:
    packet: Any = getattr(getattr(torch.ops, namespace), name, None)
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)  # and not the namespace's own attribute
    found = [getattr(packet, overload) for overload in packet.overloads()] if is_op else []
    return [op for op in found if _C._dispatch_has_kernel(op.name())]


def factories() -> list[OpOverload]:
    """Returns the ATen ops that take a device and no tensor, such as `zeros`."""
    found = []
    for candidate in _C._jit_get_all_schemas():
        arguments = candidate.arguments if candidate.name.startswith("aten::") else ()
        if any(a.name == "device" for a in arguments) and not any(
            "Tensor" in str(a.type) for a in arguments
        ):
            name = f"{candidate.name}.{candidate.overload_name}".rstrip(".")
            op = find_op(name.replace("::", ".")) if _C._dispatch_has_kernel(name) else None
            if op is not None and not is_composite(op):
                found.append(op)
    return found


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether the op is CompositeImplicitAutograd: defined only in terms of other ops."""
    name = op.name()
    return (
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, _Key.CompositeImplicitAutograd)
        and not _C._dispatch_has_kernel_for_dispatch_key(name, _Key.CPU)
    )


def run_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def run_foreach_as_loop(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeExplicitAutograd, *args, **kwargs)


def run_higher_order(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
    """Runs the op's definition in Python, which is what eager runs on the CPU."""
    return op.py_kernels[_Key.CompositeExplicitAutograd](*args, **kwargs)


def run_primitive(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs a `prims` op, which decompositions end in, as the ATen ops that implement it."""
    return op.impl_aten(*args, **kwargs)  # type: ignore[attr-defined]


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Returns the dtype that eager promotes these tensors and numbers to for a pointwise op."""
    kind = _prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return _prims_common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = decomposition_table


def lstm_decomposition() -> Callable[..., Any]:
    """Returns `torch.lstm` decomposed into plain ops, in place of one opaque oneDNN call."""
    d: Any = importlib.import_module("torch._decomp.decompositions")

    def lstm(x: Any, hx: Any, params: Any, has_biases: bool, *options: Any) -> Any:
        has_projection = hx[0].size(2) != hx[1].size(2)
        grouped = d.gather_params(params, has_biases, has_projection)
        hidden = list(zip(hx[0], hx[1], strict=True))
        output, final = d._rnn_helper(x, hidden, grouped, has_biases, *options, d.one_layer_lstm)
        h, c = zip(*final, strict=True)
        results = output, torch.stack(h), torch.stack(c)
        uses_onednn = torch.backends.mkldnn.is_available() and _C._get_mkldnn_enabled()
        is_cast = x.is_cpu and torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
        if uses_onednn and is_cast and not has_projection:  # autocast narrows that whole call
            return tuple(y.to(torch.get_autocast_dtype("cpu")) for y in results)
        return results

    return lstm


# The wrapper tensor

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
without_torch_function = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
with_torch_function = _C._EnableTorchFunction  # type: ignore[attr-defined]
without_dispatch_modes = _python_dispatch._disable_current_modes


def make_wrapper(cls: type, geometry: Any, device: torch.device) -> Any:
    """Returns a wrapper subclass tensor, with a shape, strides and a storage, but no memory."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        cls,  # type: ignore[arg-type]
        geometry.shape,
        strides=geometry.strides,
        storage_offset=geometry.offset,
        dtype=geometry.dtype,
        device=device,
    )
    if geometry.conjugated or geometry.negated:
        set_view_bits(tensor, geometry.conjugated, geometry.negated)
    return tensor


def without_data_pointer(wrapper: torch.Tensor) -> torch.Tensor:
    """Makes C++ code that asks for the wrapper's memory raise, and not get a null pointer."""
    _C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def make_unshareable(cls: type, shape: Any, dtype: torch.dtype) -> Any:
    """Returns a wrapper that answers `prim.device` itself. To C++ it is on the meta device, so
    `other.data = wrapper` raises, and does not take its null pointer."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return without_data_pointer(make(cls, shape, dtype=dtype, device="meta", dispatch_device=True))


def can_swap(tensor: torch.Tensor) -> bool:
    """Whether only Python refers to the tensor, so that `swap_tensors` would go unnoticed."""
    is_held = tensor._use_count() > 1 or weakref.getweakrefs(tensor)  # type: ignore[attr-defined]
    return not (is_held or _C._get_tracing_state())


def is_wrapper_class(kind: type) -> bool:
    """Whether the tensor subclass wraps other tensors, as a quantized weight wraps its scales."""
    return hasattr(kind, "__tensor_flatten__") or issubclass(kind, torch.masked.MaskedTensor)


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of a wrapper subclass, or is wrapped by a `torch.func` transform."""
    return is_wrapper_class(type(tensor)) or _C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is inside `torch.vmap`."""
    return _C._functorch.is_batchedtensor(tensor)


def mark_as_parameter(tensor: Any) -> None:
    tensor._is_param = True


def set_view_bits(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    _C._set_conj(tensor, conjugated)
    _C._set_neg(tensor, negated)


def share_storage(tensor: torch.Tensor, owner: torch.Tensor) -> None:
    """Gives `tensor` the storage object of `owner`; its own geometry stays."""
    torch._functionalize_unsafe_set(tensor, owner)  # type: ignore[attr-defined]


def rebind_storage(tensor: torch.Tensor, model: torch.Tensor) -> None:
    """Gives `tensor` the storage and geometry of `model`, unseen by autograd."""
    share_storage(tensor, model)
    with _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_.default._op_dk(
            _Key.CompositeExplicitAutogradNonFunctional,
            tensor,
            model.shape,
            model.stride(),
            model.storage_offset(),
        )


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def inference_mode(enabled: bool) -> Any:
    """Returns a guard like `torch.inference_mode`, but one that works inside a dispatch."""
    return _C._InferenceMode(enabled)


class plain_eager:
    """A context in which ops run as in a fresh thread: no tracing, autograd or autocast.

    Every call of a program enters it, so it is written for speed. An interrupt can come after any
    call in it, and must not leave the thread in this mode.
    """

    _modes: Any = None

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._functions = _C.DisableTorchFunction()
        self._keys = _C._ForceDispatchKeyGuard(_DEFAULT_INCLUDED, _DEFAULT_EXCLUDED)
        try:
            self._functions.__enter__()
            if _C._len_torch_dispatch_stack():
                self._modes = _python_dispatch._disable_current_modes()
                self._modes.__enter__()
            self._keys.__enter__()
            _C._set_grad_enabled(False)
        except KeyboardInterrupt:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        try:
            _C._set_grad_enabled(self._had_grad)
        finally:
            try:
                self._keys.__exit__(None, None, None)
                if self._modes:
                    self._modes.__exit__(None, None, None)
            finally:
                self._functions.__exit__(None, None, None)


_DEFAULT_INCLUDED = _C.DispatchKeySet(_Key.BackendSelect) | _C.DispatchKeySet(_Key.ADInplaceOrView)
_DEFAULT_EXCLUDED = _C.DispatchKeySet(_Key.AutocastCPU) | _C.DispatchKeySet(_Key.AutocastCUDA)


def is_inside_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call for a compiler that we do not use


# Shape inference

UNKNOWN_SHAPE = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
)


def fake_mode(shapes: ShapeEnv | None) -> Any:
    """Returns a FakeTensorMode, which infers shapes and the strides of the CPU's kernels."""
    mode = fake_tensor.FakeTensorMode(shape_env=shapes, allow_fallback_kernels=False)
    mode.cache_enabled = False  # we cache in front of it
    return mode


# Only the Python versions of many shape functions can take symbolic sizes.
python_shape_functions = enable_python_dispatcher


def make_fake(mode: Any, meta: torch.Tensor) -> torch.Tensor:
    return fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))


@contextlib.contextmanager
def quiet_inference() -> Iterator[None]:
    """Silences the fake tensors' log. When inference fails, eager's own error is raised instead."""
    fake_tensor.log.disabled, was = True, fake_tensor.log.disabled
    try:
        yield
    finally:
        fake_tensor.log.disabled = was


def declare_size(shapes: ShapeEnv, symbol: sympy.Symbol, example: int) -> None:
    shapes.backed_var_to_val[symbol] = sympy.Integer(example)
    shapes.var_to_range[symbol] = ValueRanges(0, int_oo)


def symbolic_number(shapes: ShapeEnv, expression: Any, example: Any) -> Any:
    wrapper = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[type(example)]
    return wrapper(SymNode(expression, shapes, type(example), example))


def expression_of(number: Any) -> Any:
    return number.node.expr


def size_functions() -> dict[str, Any]:
    """Returns the sympy functions that PyTorch writes symbolic sizes with, by name."""
    return vars(_size_functions)


def same_generator(a: Any, b: Any) -> bool:
    return a._cdata == b._cdata


# Autograd


def newest_autograd_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def autograd_number(node: Any) -> int:
    return node._sequence_nr()


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else autograd_number(node)


# Modules and containers

MODULE_CALL = torch.nn.Module._call_impl.__code__
NATIVE_LIBRARY = _C.__file__  # a handle on it finds the symbols of all that PyTorch links to


def container_parts(thing: Any) -> tuple[Sequence[Any], Sequence[str], Any] | None:
    """Returns a pytree container's children, keys and context, or None for any other object."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(thing))
    if node is None:
        return None
    if node.flatten_with_keys_fn is None:
        children, context = node.flatten_fn(thing)
        return children, [f"[{i}]" for i in range(len(children))], (node, context)
    keyed, context = node.flatten_with_keys_fn(thing)
    if dataclasses.is_dataclass(thing):  # whose keyed context is not the one that rebuilds it
        context = node.flatten_fn(thing)[1]
    return [child for _, child in keyed], [str(key) for key, _ in keyed], (node, context)


def map_tensors(function: Callable[[torch.Tensor], Any], nest: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, nest)


def rebuild_container(children: Sequence[Any], context: Any) -> Any:
    node, inner = context
    return node.unflatten_fn(children, inner)


def move_module() -> tuple[type, str]:
    """Returns the owner and the attribute name of the method behind `Module.to`."""
    return torch.nn.Module, "_apply"


def running_fx_node(frame: Any) -> torch.fx.Node | None:
    """Returns the FX node that the frame is running, if it is a GraphModule's `forward`."""
    code = frame.f_code
    module = frame.f_locals.get("self") if code.co_name == "forward" else None
    if not isinstance(module, torch.fx.GraphModule):
        return None
    index = module._lineno_map.get(frame.f_lineno - code.co_firstlineno)
    if module not in _fx_nodes or _fx_nodes[module][0] is not code:
        _fx_nodes[module] = code, [weakref.ref(node) for node in module.graph.nodes]
    nodes = _fx_nodes[module][1]
    return nodes[index]() if index is not None and index < len(nodes) else None


_fx_nodes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def writes_to(tensor: torch.Tensor) -> int:
    """Returns the tensor's version counter, which in-place ops advance; 0 in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def awaits_first_call(lazy_layer: Any) -> bool:
    return hasattr(lazy_layer, "_initialize_hook")


def finish_lazy_layer(layer: Any, args: Any, kwargs: Any) -> None:
    layer._infer_parameters(layer, args, kwargs)


def own_tensors(module: torch.nn.Module) -> Sequence[dict[str, Any]]:
    return module._parameters, module._buffers


def adam_updates() -> tuple[Any, Sequence[str]]:
    """Returns the module that holds Adam's and AdamW's update, and the names of its versions. They
    take the same arguments, and the first is a loop over the parameters."""
    return importlib.import_module("torch.optim.adam"), (
        "_single_tensor_adam",
        "_multi_tensor_adam",
        "_fused_adam",
    )


# Dynamo and torch.export


def uncompiled(model: Any) -> Any:
    """Returns the model that `torch.compile` wrapped, or the model itself."""
    while isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        model = model._orig_mod
    return getattr(model, "_torchdynamo_orig_callable", model)


class DynamoFrame(NamedTuple):
    """What Dynamo knows of the graph that it is handing to a backend."""

    inputs: list[str]  # as Python, such as "L['self']._modules['fc']._parameters['bias']"
    model: tuple[str, type] | None  # the frame's first variable that is a module, and its class
    stack: list[Any]  # of frame summaries, down to the line at which the graph ends
    break_reason: str
    failed_guards: list[str]  # one for each graph that the frame had already
    code: list[Any]  # of each function that it has traced


def dynamo_frame(graph: Any) -> DynamoFrame:
    dynamo: Any = torch._dynamo
    frame, end = (
        dynamo.symbolic_convert.InstructionTranslator.current_tx(),
        graph.compile_subgraph_reason,
    )
    modules = (x for x in frame.f_locals.items() if isinstance(x[1], torch.nn.Module))
    failed = dynamo.utils.get_metrics_context()._metrics.get("recompile_reason")
    return DynamoFrame(
        [node.meta["grapharg"].source.name for node in graph.graph.find_nodes(op="placeholder")],
        next(((name, type(module)) for name, module in modules), None),
        list(end.user_stack),
        end.reason if end.graph_break else "",
        [failed] if failed else [],
        list({id(code): code for code in frame.output.traced_code}.values()),
    )


def through_aot_autograd(graph: Any, inputs: Any, forward: Any, backward: Any) -> Any:
    """Gives AOTAutograd's functional ATen graphs to the `forward` and `backward` compilers, whose
    results take one list. An inference graph ends in the writes to its inputs."""
    aot: Any = importlib.import_module("torch._dynamo.backends.common").aot_autograd

    def boxed(compiler: Any) -> Any:
        def compile(graph: Any, examples: Any) -> Any:
            compiled: Any = functools.partial(compiler(graph))
            compiled._boxed_call = True
            return compiled

        return compile

    compilers = {"fw_compiler": boxed(forward), "bw_compiler": boxed(backward)}
    # oneDNN's LSTM op hides a workspace from its graph, without which its gradient crashes.
    has_lstm = any(node.target is torch.lstm for node in graph.graph.nodes)
    has_lstm |= any(isinstance(x, torch.nn.LSTM) for x in graph.modules())
    was_enabled = _C._get_mkldnn_enabled()
    try:
        _C._set_mkldnn_enabled(was_enabled and not has_lstm)
        return aot(**compilers, keep_inference_input_mutations=True)(graph, inputs)
    finally:
        _C._set_mkldnn_enabled(was_enabled)


def are_saved_for_backward(graph: torch.fx.Graph) -> list[bool]:
    """Tells, for each result of an AOTAutograd graph, whether it is only for the backward pass."""
    descriptions = graph.output_node().meta.get("desc", ())
    return [type(x).__name__.startswith("SavedForBackwards") for x in descriptions]


def aot_input(node: torch.fx.Node) -> tuple[int, list[str]] | None:
    """Returns the index of a placeholder's Dynamo input, and the attribute path from there."""
    origin: Any = node.meta.get("desc")
    attributes: list[str] = []
    while hasattr(origin, "attr"):
        origin, attributes = origin.base, [origin.attr, *attributes]
    return (origin.idx, attributes) if type(origin).__name__ == "PlainAOTInput" else None


@functools.cache
def exported_codes() -> dict[str, Mapping[int, Any]]:
    """Returns the enum codes of the .pt2 format, by the tag of the argument that uses them."""
    serde = importlib.import_module("torch._export.serde.serialize")
    return {
        "as_scalar_type": serde._SERIALIZE_TO_TORCH_DTYPE,
        "as_layout": serde._SERIALIZE_TO_TORCH_LAYOUT,
        "as_memory_format": serde._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    }


def container_class(serialized_name: str) -> type | None:
    """Returns the pytree class with this serialized name, if its library has been imported."""
    return _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(serialized_name)


def container_unflattener(serialized_name: str) -> Callable[[Any, Any], Any] | None:
    """Returns what builds such a container from its children and its context, if its library has
    been imported and the context is plain JSON. Reading any other context could import a module."""
    kind: Any = container_class(serialized_name)
    if kind is None or _pytree.SUPPORTED_SERIALIZED_TYPES[kind].from_dumpable_context:
        return None
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn


# The lazy device


def lazy_entry_points(step: Callable[..., None]) -> Mapping[tuple[Any, str], Any]:
    """Returns the attributes to replace, so that `torch._lazy`'s functions reach our backend."""
    return {
        (_C._lazy, "_mark_step"): step,
        (_C._lazy, "_wait_device_ops"): lambda devices: None,
        (_C._lazy, "_sync_multi"): step,
        (_C._lazy, "_get_default_device_type"): lambda: "CPU",
    }


def torchscript_entry_point() -> tuple[Any, str]:
    return _C._lazy_ts_backend, "_init"


def lazy_device_is_taken() -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key("aten::empty.memory_format", "Lazy")


def register(library: torch.library.Library, op: str, key: str, kernel: Callable[..., Any]) -> None:
    """Registers a kernel, even for a dispatch key whose name `library.impl` cannot parse."""
    library.m.impl(op, getattr(_Key, key), kernel)  # type: ignore[union-attr]


def unregister(library: torch.library.Library) -> None:
    library._destroy()


# TorchScript


def script_object(module: torch.jit.ScriptModule) -> Any:
    """Returns the object that the module's TorchScript graphs take as `self`."""
    return module._c


def script_method(owner: Any, name: str) -> Any:
    """Returns the TorchScript method, which has `.graph` and `.schema`, or None."""
    return owner._get_method(name) if owner._has_method(name) else None


def script_class_name(owner: Any) -> str:
    return owner._type().name()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_script_module(thing: object) -> bool:
    return isinstance(thing, _C.ScriptModule)


def graph_of_node(node: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Returns a TorchScript graph of one node, with calls inlined. The graph takes `inputs`, which
    leave out the node's constant functions, and returns a tuple of `outputs`."""
    graph = _C.Graph()
    copies = {value.unique(): graph.addInput().setType(value.type()) for value in inputs}

    def copied(value: Any) -> Any:
        if value.unique() not in copies:
            copies[value.unique()] = graph.appendNode(
                graph.createClone(value.node(), copied)
            ).output()
        return copies[value.unique()]

    for value in node.inputs():
        copied(value)
    clone = graph.appendNode(graph.createClone(node, copied))
    copies.update(
        (old.unique(), new) for old, new in zip(node.outputs(), clone.outputs(), strict=True)
    )
    packed = graph.appendNode(graph.create("prim::TupleConstruct", list(map(copied, outputs))))
    packed.output().setType(_C.TupleType([value.type() for value in outputs]))
    graph.registerOutput(packed.output())
    _C._jit_pass_inline(graph)
    return graph


def as_function(graph: Any) -> Any:
    return _C._create_function_from_graph("node", graph)
