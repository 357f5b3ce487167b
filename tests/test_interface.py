"""The public names are a promise, so a change to them has to be made here too."""

import explorer
from explorer import lazy

PUBLIC = """BackendError Cancelled CompileError Computation Cost Device DeviceError Difference
    Dispatch Dispatches Explorer ExplorerError FallbackWarning Figure FitWarning GraphEditor
    GuardError InvalidValueError Kernel KernelError
    Lowered LoweredModule Mismatch MlirError Op OutOfMemoryError OutOfRangeError Overlay
    Pass PassError Passes Profile Program Rewrite
    Schedule ScheduleError Selection Simulation SimulationError Source Stage Stages Sweep Target
    Verification devices diff dynamic dynamo explore kernel language lazy load load_vmfb open_mlir
    open_onnx python_op record_calls register_backend roofline side_by_side
    sweep targets to_backend trace"""
LAZY = "get_latest_computation history initialize mark_step metrics set_parameter_name shutdown"


def test_the_public_names():
    assert sorted(explorer.__all__) == dir(explorer) == PUBLIC.split()
    assert lazy.__all__ == LAZY.split()
    assert all(getattr(explorer, name).__doc__ for name in explorer.__all__)
