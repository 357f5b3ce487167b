import pytest
from random_programs import KINDS, outcome_of


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_a_random_program_agrees_with_eager(seed, device):
    outcome, details = outcome_of(f"{device} {seed}")
    assert outcome != "wrong", details
