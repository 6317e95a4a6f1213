"""A row's columns."""

import math
from collections.abc import Container
from typing import Any

from rollq.bulk import FileError
from rollq.bulk.records import parse_cell
from rollq_schemas.text import listing

_SYNONYMS = dict.fromkeys(("system_prompt", "system_message"), "system")


def column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


class Columns:
    """A row's columns by their keys. Those that nobody takes are its meta, and those of `only_meta` have no key."""

    def __init__(self, fields: dict[str, Any], only_meta: Container[str], prompt_keys: Container[str]) -> None:
        self.rest = dict(fields)
        self.names: dict[str, list[str]] = {}
        for name in fields:
            if (key := column_key(name)) not in only_meta:
                self.names.setdefault(key if key in prompt_keys else _SYNONYMS.get(key, key), []).append(name)

    def get(self, key: str) -> Any:
        """Returns None for a column that is missing or blank."""
        if len(names := self.names.get(key, ())) > 1:
            raise ValueError(f"the columns {listing(names)} mean the same; keep one")
        return None if not names or is_blank(self.rest[names[0]]) else self.rest[names[0]]

    def take(self, key: str) -> Any:
        return self.rest.pop(self.names.pop(key)[0]) if key in self.names else None

    def refusal(self, key: str, problem: str, remedy: str) -> FileError:
        """Without the column every row would run, but not as its author meant, so the whole file is refused."""
        name = self.names[key][0]
        return FileError(f"the column {name!r} {problem}; {remedy}, or give --meta-column {name!r} if it is only data")


def structured(key: str, value: Any) -> Any:
    """A table holds a list or an object as JSON text, and some hold each item of a list in that way."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [structured(key, item) for item in value]
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_cell(value)
    except ValueError as error:
        raise ValueError(f"its {key} cannot be read: {error}") from None


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))
