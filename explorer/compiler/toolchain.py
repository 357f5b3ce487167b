"""What a toolchain has to say of itself: its stages, and how it compiles."""

from __future__ import annotations

import abc
import enum
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.compiler.mlir_tools import IREE, MlirModule, MlirTools
from explorer.compiler.passes import Pass
from explorer.errors import ExplorerError
from explorer.lowering.schedules.schedule import Placed
from explorer.target import Target

# By the name that a target gives. Each of these defines a TOOLCHAIN.
MODULES = {
    "iree": "explorer.compiler.iree.toolchain",
    "upstream": "explorer.compiler.upstream.toolchain",
}
START = "start"  # the phase of the text that a compile is given

Dumps = Mapping[str, bytes]


class BinaryFormat(enum.Enum):
    """What a toolchain's compile ends in, which decides the runtime that loads it."""

    VMFB = "a flatbuffer for IREE's runtime"
    LLVM_DIALECT = "MLIR text in the LLVM dialect, for upstream's ExecutionEngine"


@dataclass(frozen=True)
class StageSpec:
    """All the facts about a stage."""

    name: str
    parent: str  # the stage that it is made from
    phase: str  # after which the toolchain has this IR
    purpose: str
    language: str = "mlir"
    has_dataflow: bool = True  # if not, its values are addresses, and its graph is its parent's
    # For the code of kernels, which are compiled one at a time:
    suffix: str = ""  # of the files that hold it
    pass_languages: tuple[str, ...] = ()  # in which the passes that lead to it work

    @property
    def is_editable(self) -> bool:
        """Whether it is MLIR of the whole program, from which a compile can be taken up."""
        return self.language == "mlir" and not self.suffix


ATEN = StageSpec(
    "aten", "", START,
    "The ops that PyTorch ran, as recorded, with views and writes made functional.", "aten",
)  # fmt: skip
TORCH = StageSpec(
    "torch", "aten", START, "What the compiler is given: simpler ATen ops, in MLIR's torch dialect."
)
OPENED = StageSpec("mlir", "", START, "The MLIR as it was opened.")
SCHEDULED = StageSpec(
    "scheduled", "linalg", "scheduled", "The linalg ops after each step of the schedule."
)
LINALG_PURPOSE = "Each op as a nest of loops over tensors, in a form that can be fused and tiled."


@dataclass(frozen=True)
class Job:
    """A compile of the IR that stands after the phase `first`."""

    module: MlirModule
    target: Target
    flags: tuple[str, ...]
    first: str = START
    schedules: tuple[Placed, ...] = ()


class AppliedStep(NamedTuple):
    name: str
    module: MlirModule  # after it
    line: int = 0  # in a script


class Toolchain(abc.ABC):
    """It keeps no state, and its methods raise `process.Failed`."""

    package: str  # that installs it
    tools: MlirTools = IREE  # that read its IR
    stages: Sequence[StageSpec]  # each after its parent
    phases: Sequence[str]  # in order, from START
    linalg_phase: str  # after which schedules apply
    launch_stage: str  # in which launches are joined by the tensors that they pass
    buffer_phase: str  # in which temporary buffers are allocated and freed
    codegen_phase: str  # after which only machine code is left to be emitted
    binary_format: BinaryFormat
    outlines_kernels = False  # whether each kernel is cut out and compiled by itself
    outlining_phase = ""  # after which they are cut out, and have no code yet

    @abc.abstractmethod
    def identity(self, job: Job) -> Sequence[str]:
        """What the binary depends on, besides the text."""

    @abc.abstractmethod
    def compile(self, job: Job) -> tuple[bytes, Dumps | None]:
        """The binary, and the IR after each phase, by name, unless the disk had no room for it."""

    @abc.abstractmethod
    def to_linalg(self, job: Job) -> MlirModule:
        """The IR after `linalg_phase`."""

    @abc.abstractmethod
    def schedule(self, placed: Placed, module: MlirModule, target: Target) -> list[AppliedStep]:
        """None if it matches nothing. Raises `ScheduleError`."""

    @abc.abstractmethod
    def known_flags(self) -> Mapping[str, str]:
        """Those that a user may add, by name. One that is refused has the reason."""

    @abc.abstractmethod
    def passes(self, job: Job, last: str) -> list[Pass]:
        """Those that change something on the way to the phase `last`."""

    @abc.abstractmethod
    def command(self, job: Job, file: str, stage: StageSpec | None) -> str:
        """For a shell. It takes `file`, which holds the job's text, to a stage or to a binary."""

    def machine_code(self, job: Job) -> Dumps | None:
        return {}

    def fits_bindings(self, job: Job, ir_after: Callable[[str], MlirModule]) -> bool:
        """Whether no kernel has more buffers and constants than the target can give it."""
        return True

    def kernel_passes(self, job: Job, kernel: str) -> Mapping[str, list[Pass]]:
        """By the language that they work in."""
        return {}

    def kernel_reproducer(self, job: Job, kernel: str, file: str) -> str:
        """Returns a module that launches one kernel alone. The job starts after `buffer_phase`."""
        raise ExplorerError(f"{job.target.name} compiles no kernel by itself. Save a stage's text.")

    def first_phase(self, module: MlirModule, phase: str) -> str:
        """Where a compile takes up a module that was written for `phase`."""
        return phase


def toolchain_of(target: Target) -> Toolchain:
    return importlib.import_module(MODULES[target.toolchain]).TOOLCHAIN


def stages_for(target: Target, is_scheduled: bool = False) -> list[StageSpec]:
    """Those after the first MLIR."""
    own = [x for x in toolchain_of(target).stages if not x.suffix or x.name in target.code_stages]
    if not is_scheduled:
        return own
    linalg, following, *rest = own
    return [linalg, SCHEDULED, replace(following, parent=SCHEDULED.name), *rest]
