"""What we assume of PyTorch's private interfaces. A release that differs fails here first."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from explorer.graph import Source
from explorer.recording import torch_private as private
from explorer.recording.geometry import Geometry
from explorer.recording.shapes.symbols import Symbols
from explorer.recording.tracing.refusals import NO_MEMORY

aten = torch.ops.aten
LAYOUT = Geometry((2, 3), (1, 2), 1, torch.float16)


class Shell(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(f"{op} was dispatched")


class Seen(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def shell(geometry=LAYOUT):
    return private.make_wrapper(Shell, geometry, torch.device("cpu"))


def test_ops_are_found_by_name_and_have_schemas():
    assert private.find_op(private.op_name(aten.add.Tensor)) is aten.add.Tensor
    assert aten.add.Scalar in private.overloads("aten", "add")
    assert private.schema(aten.add_.Tensor).is_mutable
    assert {aten.empty.memory_format, aten.arange.default} <= set(private.factories())


def test_composite_foreach_and_primitive_ops_unfold():
    x = torch.ones(2, 2)
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.mm.default)
    with Seen() as seen:
        private.run_composite(aten.square.default, x)
        private.run_foreach_as_loop(aten._foreach_neg.default, [x, x])
        private.run_primitive(torch.ops.prims.exp.default, x)
    assert seen.ops == [aten.pow.Tensor_Scalar, *[aten.neg.default] * 2, aten.exp.default]


def test_decompositions_and_promotion_match_eager():
    x, lstm = torch.randn(3, 1, 2), torch.nn.LSTM(2, 2)
    torch.testing.assert_close(private.DECOMPOSITIONS[aten.silu.default](x), aten.silu(x))
    arguments = (x, (x[:1], x[:1]), list(lstm.parameters()), True, 1, 0.0, False, False, False)
    torch.testing.assert_close(private.lstm_decomposition()(*arguments), torch.lstm(*arguments))
    assert private.promoted_dtype([x.half(), x.double().sum(), 1]) == torch.float16


def test_a_wrapper_has_a_geometry_and_a_storage_object_that_keeps_attributes():
    a, b = shell(), shell(LAYOUT._replace(shape=(6,), strides=(1,), negated=True))
    a.untyped_storage().note = "kept"
    private.share_storage(b, a)
    assert Geometry.of(a) == LAYOUT and b.shape == (6,) and b.is_neg()
    assert b.untyped_storage().note == "kept"
    assert private.storage_identity(a) == private.storage_identity(b)


def test_a_wrapper_becomes_another_or_a_parameter():
    a, b = shell(), shell(LAYOUT._replace(shape=(6,), strides=(1,)))
    private.rebind_storage(b, a)
    private.mark_as_parameter(b)
    assert Geometry.of(b) == LAYOUT and isinstance(b, torch.nn.Parameter)


def test_plain_eager_suspends_every_mode_and_restores_it():
    x = torch.ones(2, 2, requires_grad=True)
    with Seen() as seen, torch.autocast("cpu"), torch.device("meta"):
        with private.plain_eager():
            y = x @ torch.ones(2, 2)
        assert not seen.ops and y.dtype == torch.float32 and not y.requires_grad
        assert (x @ x).dtype == torch.bfloat16 and seen.ops and torch.is_grad_enabled()
    with private.inference_mode(True):
        assert torch.ones(1).is_inference()


def test_fake_tensors_give_the_cpus_strides_and_refuse_to_guess():
    mode = private.fake_mode(None)
    x = private.make_fake(mode, torch.empty(2, 3, device="meta").T)
    with mode, private.quiet_inference():
        assert x.exp().stride() == (1, 3)
        with pytest.raises(private.UNKNOWN_SHAPE):
            x.nonzero()


def test_a_symbol_of_ours_becomes_a_symint_and_back():
    symbols = Symbols(Source)
    size = symbols.new_size(5)
    number = private.symbolic_number(symbols, size, 5)
    assert private.expression_of(number * 2) == 2 * size and bool(number > 4)
    assert list(symbols.conditions) == [size > 4]  # the question came to `evaluate_expr`


def test_a_backward_op_has_the_number_of_its_forward_op():
    y, seen = torch.ones(1, requires_grad=True).exp(), []
    forward = private.newest_autograd_node()
    y.grad_fn.register_prehook(lambda _: seen.append(private.running_autograd_node()))
    y.backward()
    assert seen == [forward] and private.running_autograd_node() is None


def test_generators_modules_and_containers():
    assert private.same_generator(torch.default_generator, torch.random.default_generator)
    assert not private.same_generator(torch.default_generator, torch.Generator())
    norm = torch.nn.BatchNorm1d(1)
    assert [len(each) for each in private.own_tensors(norm)] == [2, 3]
    assert callable(getattr(*private.move_module())) and "self" in private.MODULE_CALL.co_varnames
    children, keys, context = private.container_parts({"a": 1})
    assert keys == ["['a']"] and private.rebuild_container(children, context) == {"a": 1}


def test_the_lazy_key_can_be_taken_and_given_back():
    assert all(hasattr(*place) for place in private.lazy_entry_points(print))
    assert hasattr(*private.torchscript_entry_point())
    library = torch.library.Library("aten", "IMPL")
    library.impl(aten.empty.memory_format, print, "Lazy")
    assert private.lazy_device_is_taken()
    private.unregister(library)
    assert not private.lazy_device_is_taken()


def test_a_wrapper_can_refuse_its_pointer():
    with pytest.raises(RuntimeError, match=NO_MEMORY):
        torch.utils.dlpack.to_dlpack(private.without_data_pointer(shell()))


def test_make_fx_is_noticed_and_a_higher_order_op_has_a_definition():
    seen = []
    make_fx(lambda x: seen.append(private.is_inside_make_fx()))(torch.ones(1))
    assert seen == [True] and not private.is_inside_make_fx()
    hinted = torch.ops.higher_order.hints_wrapper
    assert private.run_higher_order(hinted, torch.neg, (torch.ones(1),), {}, {}) == -1


def test_only_a_container_with_a_plain_context_is_rebuilt_by_name():
    assert private.container_unflattener("builtins.dict")([1], ["a"]) == {"a": 1}
    assert private.container_unflattener("collections.defaultdict") is None


def test_writes_are_counted_through_views():
    tensor = torch.ones(2)
    before = private.writes_to(tensor)
    tensor[0].add_(1)
    assert private.writes_to(tensor) == before + 1
    with torch.inference_mode():
        assert private.writes_to(torch.ones(2)) == 0
