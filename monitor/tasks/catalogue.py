"""The tasks, by the name that the setting `task` gives."""

from typing import Literal

from monitor.tasks.base import Task
from monitor.tasks.binary import Binary
from monitor.tasks.multiclass import Multiclass
from monitor.tasks.ranking import Ranking
from monitor.tasks.regression import Regression

TaskName = Literal["binary", "multiclass", "regression", "ranking"]

TASKS: dict[str, type[Task]] = {
    "binary": Binary,
    "multiclass": Multiclass,
    "regression": Regression,
    "ranking": Ranking,
}


def task_class(name: str | None) -> type[Task]:
    """Returns the class of a task. A model without a task gets the base class."""
    return TASKS[name] if name else Task
