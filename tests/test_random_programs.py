import pytest
from random_programs import KINDS, outcome_of


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize(
    "seed", [*{check: seed for seed, check in enumerate(KINDS)}.values(), 3, 4, 5]
)
def test_a_random_program_agrees_with_eager(seed, device):
    outcome, details = outcome_of(f"{device} {seed}")
    assert outcome != "wrong", details
