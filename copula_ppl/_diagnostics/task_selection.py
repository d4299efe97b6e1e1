"""The argument `tasks`, which selects outputs by name."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

from copula_ppl._data.tables import TableSchema

type TaskSelection = Hashable | Iterable[Hashable] | None


def is_task_list(tasks: TaskSelection) -> TypeGuard[Iterable[Hashable]]:
    return isinstance(tasks, Iterable) and not isinstance(tasks, str)


def read_tasks(tasks: TaskSelection, schema: TableSchema) -> list[int]:
    """Return the indices of one task name or of a list of names, and of all tasks for None."""
    if tasks is None:
        return list(range(len(schema)))
    names: Iterable[Any] = tasks if is_task_list(tasks) else [tasks]
    if not (task_indices := [schema.index(name, "tasks") for name in names]):
        raise ValueError("tasks is empty.")
    return list(dict.fromkeys(task_indices))
