"""The function behind the fixtures that hold the released kernel `tiled_product`.

They were written once, with `python tests/tiled_fixture_model.py FOLDER`, and never again.
"""

import sys

import torch

import explorer


def products(x, weight):
    y = torch.conv2d(x, weight, padding=1, stride=(1, 2)).flatten(2)
    return y, y.mT @ y


def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 16, 23, 37), torch.randn(19, 16, 3, 3) / 12


if __name__ == "__main__":
    explorer.trace(products, *inputs()).compile("cpu").save(sys.argv[1])
