import pytest
import torch
from field_cases import CASES
from oracle import assert_close, to

import explorer
from explorer import lazy
from explorer.lowering import syntax

ON_THE_HOST = {"result_shape_depends_on_data": {"aten.index.Tensor": 1, "aten.nonzero": 1}}

pytestmark = pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long_cases("vulkan", but="batch_norm|float16|int64")
def test_a_program_gives_eagers_results_on_two_calls(name, device):
    (model, args), (eager, eager_args) = CASES[name](), CASES[name]()
    computation = explorer.trace(model, *args)
    assert syntax.parse(computation.to_string()).operation.verify()
    program = computation.compile(device)
    for _ in range(2):
        assert_close((program(*args), args), (eager(*eager_args), eager_args))
    assert program.fallbacks == ON_THE_HOST.get(name, {})


@pytest.mark.parametrize("name", CASES)
def test_the_lazy_device_gives_eagers_results(name, lazy_cpu):
    (model, args), (eager, eager_args) = CASES[name](), CASES[name]()
    if isinstance(model, torch.nn.Module):
        model.to("lazy")
    args = to("lazy", args)
    result = model(*args)
    lazy.mark_step()
    assert_close(to("cpu", (result, args)), (eager(*eager_args), eager_args))
    assert lazy.metrics().fallbacks == ON_THE_HOST.get(name, {})
