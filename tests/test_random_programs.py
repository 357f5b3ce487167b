import pytest
from random_programs import KINDS, check_lazy, outcome_of

pytestmark = pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")

CASES = [
    "traced 0",
    "lazy 1",
    "sharing 2",
    "shapes 19",
    "layers 22",
    "dag 1019",
    "dag 1041",
    "training 2",
    "kernel 0",
    "kernel 1",
    "kernel 298",
    "loops 1047",
]
CASES += [f"state {seed}" for seed in range(3, 7)]


@pytest.mark.parametrize("case", CASES)
def test_a_random_program_agrees_with_eager(case, device):
    outcome, details = outcome_of(f"{device} {case}")
    assert outcome != "wrong", details


def test_each_kind_of_random_program_is_among_those():
    assert {case.split()[0] for case in CASES} == KINDS.keys()


def test_no_integer_is_divided_by_the_padding_of_a_vector():
    """In this program IREE keeps the divisor of a `% 2` in a buffer, and reads past its end."""
    check_lazy(10161, "cpu")
