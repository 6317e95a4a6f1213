"""A row's columns, and the warnings about those that may not do what their author meant."""

import logging
import math
from collections import Counter
from typing import Any

from rollq.bulk.records import parse_cell
from rollq_schemas.text import listing

log = logging.getLogger("rollq")

AS_META = "comes back in meta, and changes nothing"


def column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


class Columns:
    """A row's columns by their keys. Those that nobody takes are its meta."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.rest = dict(fields)
        self.names: dict[str, list[str]] = {}
        for name in fields:
            self.names.setdefault(column_key(name), []).append(name)

    def get(self, key: str) -> Any:
        """Returns None for a column that is missing or blank."""
        if len(names := self.names.get(key, ())) > 1:
            raise ValueError(f"the columns {listing(names)} mean the same; keep one")
        return None if not names or is_blank(self.rest[names[0]]) else self.rest[names[0]]

    def take(self, key: str) -> Any:
        return self.rest.pop(self.names.pop(key)[0]) if key in self.names else None


class Remarks:
    """Each remark is logged once, with the first row that it is about and the number of others."""

    def __init__(self) -> None:
        self.where = ""
        """The place of the row that is being read."""
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, remark: str) -> None:
        self._counts[remark] += 1
        self._first_places.setdefault(remark, self.where)

    def warn(self) -> None:
        for remark, count in self._counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            log.warning("%s%s: %s", self._first_places[remark], others, remark)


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
