import pytest
from random_programs import KINDS, check_lazy, outcome_of


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize(
    "seed", [*{check: seed for seed, check in enumerate(KINDS)}.values(), 3, 4, 5]
)
def test_a_random_program_agrees_with_eager(seed, device):
    outcome, details = outcome_of(f"{device} {seed}")
    assert outcome != "wrong", details


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
def test_no_integer_is_divided_by_the_padding_of_a_vector():
    """In this program IREE keeps the divisor of a `% 2` in a buffer, and reads past its end."""
    check_lazy(10161, "cpu")
