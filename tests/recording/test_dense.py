"""Sparse, nested and quantized tensors are refused, wherever they come in."""

import pytest
import torch

import explorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

MAKERS = {
    "sparse": (torch.Tensor.to_sparse, "to_dense"),
    "compressed": (torch.Tensor.to_sparse_csr, "to_dense"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[:2]]), "to_padded_tensor"),
    "quantized": (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "dequantize"),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_the_refusal_names_the_remedy(kind, lazy_cpu):
    (make, remedy), x = MAKERS[kind], torch.eye(3)
    given, program = make(x), explorer.trace(torch.relu, x).compile("cpu")
    holder = torch.nn.Module()
    holder.register_buffer("weight", given)
    uses = [
        lambda: explorer.trace(torch.relu, given),
        lambda: explorer.trace(lambda batch: batch["x"][0], {"x": [given]}),
        lambda: explorer.dynamic(given, 0),
        lambda: explorer.trace(lambda x: holder.weight.relu(), x),
        lambda: explorer.trace(make, x),
        lambda: program(given),
        lambda: program.verify(given),
        lambda: given.to("lazy"),
        lambda: holder.to("lazy"),
        lambda: given @ x.to("lazy"),
        lambda: make(x.to("lazy")),
    ]
    for use in uses:
        with pytest.raises(explorer.ExplorerError, match=f"Only dense tensors.*{remedy}"):
            use()


def test_a_quantized_layer_and_a_sparse_factory_are_refused(lazy_cpu):
    with pytest.raises(explorer.ExplorerError, match="this one is quantized"):
        explorer.trace(torch.ao.nn.quantized.dynamic.Linear(3, 3), torch.eye(3))
    with pytest.raises(explorer.ExplorerError, match="this one is sparse"):
        torch.zeros(3, layout=torch.sparse_coo, device="lazy")


def test_a_python_op_may_use_one():
    adjacency, x = torch.eye(3).flip(0).to_sparse(), torch.randn(3, 2)
    spread = explorer.python_op(lambda x: adjacency @ x)
    assert torch.equal(explorer.trace(spread, x).compile("cpu")(x), x.flip(0))
