"""nbgrader's settings for the assignments. docs/homework.md has the commands."""

from typing import Any

from nbclient.exceptions import DeadKernelError
from nbgrader.converters import Autograde
from nbgrader.preprocessors import Execute


class ExecuteAfterCrashes(Execute):
    """Makes a cell that kills Python an ordinary error. nbgrader would leave no score at all."""

    def preprocess_cell(self, cell: Any, resources: Any, index: int) -> Any:
        self._running = cell
        return super().preprocess_cell(cell, resources, index)

    def preprocess(self, notebook: Any, resources: Any = None, km: Any = None) -> Any:
        for _ in notebook.cells:
            try:
                return super().preprocess(notebook, resources, km)
            except DeadKernelError:
                error = 'raise RuntimeError("This cell crashed Python, so it was left out.")'
                self._running.source = f"{error}\n{self._running.source}"
        return super().preprocess(notebook, resources, km)


c = get_config()  # noqa: F821
c.CourseDirectory.course_id = "explorer"
c.Autograde.autograde_preprocessors = [
    ExecuteAfterCrashes if step is Execute else step
    for step in Autograde.autograde_preprocessors.default()
]
c.Execute.timeout = 120  # seconds for a cell. The slowest solution takes a few.
