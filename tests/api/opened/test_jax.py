import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import explorer

pytestmark = pytest.mark.xdist_group("jax")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """In a process of its own, since JAX has threads and an LLVM of its own."""
    folder = tmp_path_factory.mktemp("jax")
    subprocess.run([sys.executable, Path(__file__).with_name("jax_models.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("suffix", ["mlir", "mlirbc"])
@pytest.mark.parametrize("name", ["mlp", "scan", "while_loop"])
@pytest.mark.long_cases("mlp-mlir$|while_loop-mlirbc")
def test_an_export_is_drawn_with_its_lines_and_agrees_with_jax(exports, name, suffix):
    stage = explorer.open_mlir(exports / f"{name}.{suffix}")
    (tanh,) = (op for op in stage.ops if op.name == "stablehlo.tanh")
    assert "jnp.tanh(" in tanh.source.code and tanh.source.place.startswith("jax_models.py")
    figure = stage.draw()
    assert tanh.source.place in figure.to_svg()
    wanted = {"hidden", "head"} if name == "mlp" else {"stablehlo.while", "condition"}
    assert wanted <= {cluster.label for cluster in figure.clusters}
    x, w, *expected = numpy.load(exports / f"{name}.npz").values()
    assert stage.compile("cpu").compare(lambda *_: expected, x, w).ok
