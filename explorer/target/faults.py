"""Known bugs of compilers and drivers. Each workaround is registered for the fault it avoids.

Each fault has a reproducer among the tests, which fails once the bug is fixed. The faults of one
old driver are detected by the Vulkan self-test instead.
"""

from __future__ import annotations

import enum


class Culprit(enum.Enum):
    IREE = "IREE 3.14 and the torch-mlir inside it"
    SPIRV = "IREE 3.14's SPIR-V backend"
    VULKAN = "Vulkan drivers, such as Mesa 26.1's lavapipe"
    MESA_22 = "Mesa 22.3's lavapipe"
    WASM = "IREE 3.14's WebAssembly backend"

    @property
    def faults(self) -> frozenset[Fault]:
        return frozenset(fault for fault in Fault if fault.culprit is self)


IREE, SPIRV, VULKAN, MESA_22, WASM = Culprit


@enum.unique
class Fault(enum.Enum):
    def __init__(self, culprit: Culprit, symptom: str) -> None:
        self.culprit, self.symptom = culprit, symptom

    CONSTANT_REDUCTION = IREE, "The vectorizer adds a constant once, where a sum has it n times."
    REPEATED_SUMS = IREE, "Aggressive fusion adds a sum up again in each iteration of a later one."
    MERGED_FILLS = (
        IREE,
        "Fills of adjacent slices are merged, which fails if they are in reverse order.",
    )
    CROSSED_READS = IREE, "Of a reduction read along two axes, only the diagonal is written."
    STRIDED_SLICE_FUSION = IREE, "A cheap op fused into a strided slice is computed only in part."
    IN_PLACE_WRITES = IREE, "A write goes in place, into an argument or a value still to be read."
    OVERLAPPING_RESULTS = IREE, "One kernel writes a tensor and a slice of it, in any order."
    MERGED_CONCATENATIONS = IREE, "Concatenations of one size that begin alike share one buffer."
    LOST_OFFSETS = IREE, "An offset into a buffer is lost as it enters or leaves a region."
    SELF_COMPARISON = IREE, "x == x is folded to true, which it is not for a NaN."
    INTEGER_NEGATION = IREE, "Integers are negated by way of floats."
    F64_FUNCTIONS = IREE, "exp, log and the like fail to link for f64, or round through f32."
    RANGE_REDUCTION = IREE, "The sine of 10,000 is off by 1e-4."
    POWER_SPECIAL_CASES = IREE, "pow is exp(y log x), with no negative bases and no exact results."
    UNREAD_ROWS = IREE, "A convolution with one window fails on rows that the window does not read."
    FORGOTTEN_SLABS = IREE, "A queue's pool loses track of memory that is freed, and takes more."
    BF16_ROUND_TRIP = IREE, "A cast to bf16 and back is folded, so nothing is rounded."

    WIDENED_OPERANDS = SPIRV, "A widening fused into a matmul is unrolled, and is slow to compile."
    DEPTHWISE_RACE = SPIRV, "In a depthwise convolution, one thread zeroes what another adds to."
    MISSING_BARRIERS = SPIRV, "A thread reads workgroup memory that another has yet to write."
    TWIN_THREADS = SPIRV, "Threads along an axis that a stage never reads all add to one sum."
    WORKGROUP_LIMIT = SPIRV, "A fixed launch may have more workgroups than the target allows."
    NO_FLOAT_CONTROLS = SPIRV, "A kernel leaves the driver free to cancel and reorder terms."
    UNALIGNED_VIEWS = SPIRV, "A slice is an offset into its base, which a wide load rounds down."
    I64_VECTORS = SPIRV, "Vectors of i64 fail where they have to be computed in pairs of i32."

    NAN_FOLDING = VULKAN, "Without float controls, x * 0 and x - x are folded, which loses a NaN."
    ZERO_DIVISOR = VULKAN, "A division by a constant zero gives whatever a register holds."
    INEXACT_REMAINDER = VULKAN, "The remainder is a - b * trunc(a / b), which rounds."
    F16_ROUND_TRIP = VULKAN, "A cast to f16 and back is folded, so nothing is rounded."

    MISSING_FMAXF = WASM, "A softmax calls fmaxf, which nothing links in."

    LOOP_LIMIT = MESA_22, "A thread's loops are ended after a fixed number of iterations."
    SIGN_EXTENSION = MESA_22, "A widened integer is compared as a narrow one, and 0 >= 1 holds."
