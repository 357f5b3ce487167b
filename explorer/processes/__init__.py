"""Child processes, which may crash, hang or be cancelled without harm to the notebook.

`run` is for a program that is started for one answer, and `Worker` for one that gives many. A
`WorkerPool` keeps workers between calls.
"""

from explorer.processes.child import ChildFailed, run
from explorer.processes.pool import WorkerPool
from explorer.processes.waiting import cancellable, check_cancelled, in_thread, wait
from explorer.processes.worker import Worker

__all__ = [
    "ChildFailed",
    "Worker",
    "WorkerPool",
    "cancellable",
    "check_cancelled",
    "in_thread",
    "run",
    "wait",
]
