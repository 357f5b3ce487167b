"""What every installation must do: trace, MLIR, a run, an SVG, the widget and the README."""

import importlib.metadata
import runpy
import sys
from pathlib import Path

import torch

import explorer

assert Path(explorer.__file__).is_relative_to(sys.prefix), "this is not the installed package"
files = importlib.metadata.files("lazy-explorer") or []
top = {file.parts[0] for file in files if not file.parts[0].endswith(".dist-info")}
assert top <= {"explorer", ".."}, top

model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Softmax(-1))
x = torch.randn(2, 8)
computation = explorer.trace(model, x)
assert "torch.aten.addmm" in computation.to_string()
program = computation.compile("cpu", strict=True)
torch.testing.assert_close(program(x), model(x))
assert program.stages["asm"].lines(module="0")
assert program.profile(x).rows

computation.draw().save("net.svg")
assert "Softmax" in Path("net.svg").read_text()
explorer.explore(model, x).save_html("net.html")
assert "linalg.matmul" in Path("net.html").read_text()

softmax = explorer.open_mlir("softmax.mlir").compile("cpu")
torch.testing.assert_close(softmax(x), x.softmax(-1))
torch.testing.assert_close(torch.compile(model, backend="explorer")(x), model(x))
readme = Path(__file__).parents[1].joinpath("README.md").read_text("utf-8")
example = Path("example.py")  # a kernel's source must be in a file
example.write_text(readme.partition("```python\n")[2].partition("```")[0], "utf-8")
runpy.run_path(str(example))
print(f"The main job works with torch {torch.__version__}.")
