"""What is compiled for, as data: types, limits, registers, flags and known faults."""

from explorer.target.faults import Fault
from explorer.target.model import Registers, Target
from explorer.target.registry import find_target, targets

__all__ = ["Fault", "Registers", "Target", "find_target", "targets"]
