"""The interface of a toolchain: its stages, its binary format, and how it compiles."""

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
        """Whether this is MLIR of the whole program, from which a compile can resume."""
        return self.language == "mlir" and not self.suffix


ONNX = StageSpec("onnx", "", START, "The nodes of the ONNX file, without its weights.", "onnx")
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
    """A compile of a module, which holds the IR after the phase `first`."""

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
    """A compiler from MLIR to a binary. It has no state, and its methods raise `process.Failed`."""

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
        """Returns all that the binary depends on besides the text, for the cache key."""

    @abc.abstractmethod
    def compile(self, job: Job) -> tuple[bytes, Dumps | None]:
        """Returns the binary, and the IR after each phase unless the disk is full."""

    @abc.abstractmethod
    def to_linalg(self, job: Job) -> MlirModule:
        """Returns the IR after `linalg_phase`."""

    @abc.abstractmethod
    def schedule(self, placed: Placed, module: MlirModule, target: Target) -> list[AppliedStep]:
        """Returns the IR after each step; nothing if it matches no op. Raises `ScheduleError`."""

    @abc.abstractmethod
    def known_flags(self) -> Mapping[str, str]:
        """Maps each flag's name to why a user may not give it, or to "" if they may."""

    @abc.abstractmethod
    def passes(self, job: Job, last: str) -> list[Pass]:
        """Returns the passes that change something on the way to the phase `last`."""

    @abc.abstractmethod
    def command(self, job: Job, file: str, stage: StageSpec | None) -> str:
        """Returns the shell command from the job's text in `file` to a stage or a binary."""

    def machine_code(self, job: Job) -> Dumps | None:
        return {}

    def fits_bindings(self, job: Job, ir_after: Callable[[str], MlirModule]) -> bool:
        """Returns whether each kernel's buffers and constants are within the target's limits."""
        return True

    def kernel_passes(self, job: Job, kernel: str) -> Mapping[str, list[Pass]]:
        """Returns the passes that compile one outlined kernel, by the language they work in."""
        return {}

    def kernel_reproducer(self, job: Job, kernel: str, file: str) -> str:
        """Returns a module that launches one kernel alone. The job starts after `buffer_phase`."""
        raise ExplorerError(f"{job.target.name} compiles no kernel by itself. Save a stage's text.")

    def first_phase(self, module: MlirModule, phase: str) -> str:
        """Returns the phase at which a compile resumes, for a module written for `phase`."""
        return phase


def toolchain_of(target: Target) -> Toolchain:
    return importlib.import_module(MODULES[target.toolchain]).TOOLCHAIN


def stages_for(target: Target, is_scheduled: bool = False) -> list[StageSpec]:
    """Returns the stages that follow the first MLIR, for this target."""
    own = [x for x in toolchain_of(target).stages if not x.suffix or x.name in target.code_stages]
    if not is_scheduled:
        return own
    linalg, following, *rest = own
    return [linalg, SCHEDULED, replace(following, parent=SCHEDULED.name), *rest]
