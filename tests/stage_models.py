"""Small models whose lines the tests of stages and analyses know."""

import inspect

import torch
from torch import nn

import explorer


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.first = nn.Linear(8 * 8 * 8, width)
        self.twins = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.last = nn.Linear(width, 4)

    def forward(self, x):
        x = self.norm(self.conv(x))
        x = torch.relu(x)
        x = self.first(x.flatten(1))
        x = torch.tanh(self.twins[0](x))
        x = torch.tanh(self.twins[1](x))
        return self.last(x).softmax(-1)


def image():
    return torch.randn(4, 3, 8, 8)


def net_program(device="cpu", **options):
    return explorer.trace(Net().eval(), image()).compile(device, **options)


def line_of(code, function=Net.forward):
    lines, first = inspect.getsourcelines(function)
    (found,) = [number for number, line in enumerate(lines, first) if code in line]
    return found


def text_at(stage, lines):
    text = stage.to_string().split("\n")
    return "\n".join(text[line - 1] for line in lines)


def elementwise_kernel(body):
    """MLIR for a matrix, in which `body` makes %y from the element %x."""
    return f"""
func.func @kernel(%in: tensor<?x?xf32>) -> tensor<?x?xf32> {{
  %out = linalg.generic {{
      indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}}
      outs(%in : tensor<?x?xf32>) {{
  ^bb0(%x: f32):
    {body}
    linalg.yield %y : f32
  }} -> tensor<?x?xf32>
  return %out : tensor<?x?xf32>
}}"""
