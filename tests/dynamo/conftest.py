import pytest
import torch

import explorer


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    explorer.dynamo.reset()
