"""Opens a GPU through its maker's own interface: Metal, CUDA or HIP."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

import iree.runtime as iree

from explorer.errors import CompileError, DeviceError
from explorer.runtime.drivers import self_test
from explorer.runtime.drivers.remote import RemoteSession
from explorer.target import Target

# IREE's runtime does not tell a GPU's model, so the first whose code passes the self-test is taken.
_MODELS = {
    "cuda": [f"--iree-cuda-target=sm_{n}" for n in (80, 60)],
    "hip": [f"--iree-rocm-target=gfx{n}" for n in (1100, 1101, 1102, 1200, 1201, 942, "90a")],
}


@functools.cache
def opened(target: Target) -> tuple[Target, self_test.Connect, RemoteSession] | str:
    """Returns the first such GPU's target, connector and session, or why there is none."""
    if target.name not in iree.query_available_drivers():
        return "IREE has no driver for it on this system"
    connect = functools.partial(RemoteSession, (target.name,), dict(os.environ))
    try:
        session = connect()
    except (DeviceError, RuntimeError):
        return "its driver finds no such GPU"
    for flag in _MODELS.get(target.name, [""]):
        flags = tuple(flag if x.partition("=")[0] in flag else x for x in target.flags)
        try:
            return (
                self_test.with_working_types(replace(target, flags=flags), connect),
                connect,
                session,
            )
        except (CompileError, DeviceError) as error:
            reason = str(error)
    session.close()
    if models := [flag.partition("=")[2] for flag in _MODELS.get(target.name, ())]:
        return f"it runs the code for none of {', '.join(models)}: {reason}"
    return reason
