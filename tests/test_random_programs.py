import pytest
from random_programs import CHECKS


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize("seed", range(len(CHECKS)))
def test_a_random_program_agrees_with_eager(seed):
    check, device = CHECKS[seed % len(CHECKS)]
    check(seed, device)
