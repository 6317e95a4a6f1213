"""A stream's saved state. It is plain data, so JSON and `torch.load(weights_only=True)` both take it.

It holds the open tasks, which may be objects. Pickle would let a state run any code, so an object is saved as the name
of its class and its fields. Loading imports nothing, and calls no constructor but those of the value types below.
"""

import base64
import contextlib
import datetime
import enum
import functools
import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from rollq.training.source import GroupSource
from rollq_schemas.errors import RollqError

log = logging.getLogger("rollq")

# A state is saved often, and holds hundreds of tasks. Larger ones are taken from the source again.
MOST_TASK_BYTES = 4 * 1024 * 1024
_CLASS, _CONTENT, _BYTES_A_VALUE = "$class", "$content", 8


class State(msgspec.Struct, forbid_unknown_fields=True):
    stream: str
    position: int
    open: list[int]
    versions: dict[str, int]
    dropped: dict[str, int]
    step: int | None = None
    """An earlier release's state lacks this and the fields below."""
    tasks: dict[str, Any] = {}
    """The open ones, by their index."""
    environments: dict[str, dict[str, int]] = {}
    """The drops of each."""


def parse_state(state: Mapping[str, Any]) -> State:
    try:
        return msgspec.convert(state, State)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not what a stream's state_dict() returned: {error}") from None


def open_items(saved: State, source: GroupSource, replayed: Iterator[Any] | None) -> dict[int, Any]:
    """By index. `replayed` gives the user's items again from the first, and loses those that the state covers."""
    items, noun, taken, is_changed = {}, source.noun, 0, False
    for key, data in saved.tasks.items():
        with contextlib.suppress(LookupError):
            items[int(key)] = source.revive(data)
    lacking = set(saved.open) - items.keys()
    for index, item in enumerate(() if replayed is None else itertools.islice(replayed, saved.position)):
        taken += 1
        is_saved, id = index in items, f"{saved.stream}-{index}"
        # The source's own item is better than an equal copy, since it may share objects with the program.
        if index in lacking or (is_saved and source.admit(id, item)[1] == saved.tasks[str(index)]):
            items[index] = item
        elif is_saved:
            is_changed = True
    if is_changed:
        remedy = "if it goes on from where it was, load the state with skip=False"
        log.warning("the source has changed since the save, and its first %d %ss are skipped; %s", taken, noun, remedy)
    if replayed is not None and taken < saved.position:
        raise RollqError(
            f"the state is at {noun} {saved.position:,}, but the source has only {taken:,}; give the stream the "
            f"same {noun}s again from the first, or pass skip=False for a source that goes on from where it was"
        )
    if replayed is None and lacking:
        raise RollqError(
            f"the state lacks {noun} {min(lacking):,}, which is over {MOST_TASK_BYTES >> 20} MiB, holds more than "
            f"data, or is of a class that is not imported; give the same {noun}s from the first, without skip=False"
        )
    return items


def _filled(empty: Any, fields: Any) -> Any:
    """Undo `__getstate__`, whose default gives the attributes, or those and the slots."""
    if hasattr(empty, "__setstate__"):
        empty.__setstate__(fields)
    else:
        for part in fields if isinstance(fields, tuple) else [fields]:
            for name, value in (part or {}).items():
                object.__setattr__(empty, name, value)
    return empty


def _items(mapping: dict[Any, Any]) -> list[Any]:
    if isinstance(mapping, defaultdict) or getattr(mapping, "__dict__", None):
        raise TypeError("it holds more than its items")
    return list(map(list, mapping.items()))


def _array(kind: type, content: tuple[str, Any]) -> Any:
    return np.array(content[1], content[0])[... if kind is np.ndarray else ()]


# For each kind of value, these give its content, and make the value again from its class and that content.
_KINDS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    enum.Enum: (lambda member: member.value, lambda kind, value: kind(value)),
    np.ndarray | np.generic: (lambda array: (array.dtype.str, array.tolist()), _array),
    bytes: (lambda data: base64.b64encode(data).decode(), lambda _, text: base64.b64decode(text)),
    tuple: (list, tuple.__new__),
    set | frozenset: (list, lambda kind, items: kind(items)),
    dict: (_items, lambda kind, items: kind(dict(items))),
    PurePath | Decimal | Fraction | UUID: (str, lambda kind, text: kind(text)),
    datetime.date: (lambda date: date.isoformat(), lambda kind, text: kind.fromisoformat(text)),
    SimpleNamespace: (vars, lambda kind, fields: kind(**fields)),
    msgspec.Struct: (msgspec.structs.asdict, lambda kind, fields: kind(**fields)),
}
_OBJECT = lambda value: value.__getstate__(), lambda kind, fields: _filled(object.__new__(kind), fields)


def _ways_of(kind: type) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]:
    if ways := next((ways for base, ways in _KINDS.items() if issubclass(kind, base)), None):
        return ways
    # This raises for a function, a lock and whatever else holds more than its attributes.
    object.__new__(kind)
    return _OBJECT


def task_as_data(task: Any) -> Any:
    """A snapshot that JSON holds exactly, in a list of one. It is None for a task that cannot be saved."""
    room = MOST_TASK_BYTES

    def convert(value: Any) -> Any:
        nonlocal room
        kind = type(value)
        if (room := room - (len(value) if kind is str else _BYTES_A_VALUE)) < 0:
            raise OverflowError
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return list(map(convert, value))
        if kind is dict and all(type(key) is str and key != _CLASS for key in value):
            return {key: convert(item) for key, item in value.items()}
        return {_CLASS: f"{kind.__module__}:{kind.__qualname__}", _CONTENT: convert(_ways_of(kind)[0](value))}

    try:
        return [convert(task)]
    except Exception:
        return None


def task_from_data(data: Any) -> Any:
    """Raises `LookupError` if one of its classes is not imported, or no longer takes what was saved."""

    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(convert, value)) if isinstance(value, list) else value
        if _CLASS not in value:
            return {key: convert(item) for key, item in value.items()}
        module, name = value[_CLASS].split(":")
        kind: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
        return _ways_of(kind)[1](kind, convert(value[_CONTENT]))

    try:
        return convert(data[0])
    except Exception as error:
        raise LookupError(repr(error)) from error
