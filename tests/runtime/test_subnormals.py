import subprocess
import sys

ON_FIVE_THREADS = """
import torch, explorer
from explorer.runtime.loading import load_isolated

torch.set_num_threads(5)
x = torch.full((2_000_003,), 1e-40)
model = lambda x: (x > 0, x * 0.5, x.double() * 1e-280)
program = explorer.trace(model, x).compile("cpu")
assert program.device.uri == "local-task"
binary = program.plan.compiled[0].binary
in_a_child = load_isolated(binary, program.device)
for results in (program(x), program(x), in_a_child.invoke("graph", [x])):
    for ours, eagers in zip(results, model(x), strict=True):
        assert eagers.all() and torch.equal(ours, eagers)
"""


def test_every_worker_keeps_subnormal_numbers():
    subprocess.run([sys.executable, "-c", ON_FIVE_THREADS], check=True)
