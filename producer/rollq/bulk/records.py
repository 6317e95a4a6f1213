"""The options that every reader takes, the records that it yields, and how a record's columns are looked up."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from rollq.bulk import FileError
from rollq_schemas.limits import check_json
from rollq_schemas.text import listing

Format = Literal["jsonl", "json", "csv", "tsv", "unquoted-tsv", "parquet", "arrow", "txt"]
FORMATS = ", ".join(get_args(Format))

# These are in order of precedence. A data set that has token ids keeps the text only for people to read.
PROMPT_COLUMNS = ("prompt_token_ids", "messages", "prompt", "conversations", "conversation")
_SYNONYMS = dict.fromkeys(("system_prompt", "system_message"), "system")
# A file that was copied from a chat or a README may still have its code fence.
FENCE = re.compile(r"```\w*")


@dataclass
class ReadOptions:
    """How the input becomes jobs. The fields are those arguments of `rollq.run`."""

    prompt_field: str | None = None
    chat: bool = False
    system: str | None = None
    drop_answer: bool = True
    meta_columns: Sequence[str] = ()
    encoding: str | None = None
    format: Format | None = None

    def __post_init__(self) -> None:
        names = self.meta_columns or ()
        self.meta_columns = [names] if isinstance(names, str) else sorted(names)
        if not isinstance(self.system, str | None):
            raise FileError(f"the system message must be text, not {type(self.system).__name__}")
        if self.format not in (None, *get_args(Format)):
            raise FileError(f"there is no format {self.format!r}; give one of {FORMATS}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            remedy = "give a name such as utf-8, cp1251 or gbk"
            raise FileError(f"there is no encoding {self.encoding!r}; {remedy}") from None

    @cached_property
    def prompt_keys(self) -> tuple[str, ...]:
        return PROMPT_COLUMNS if self.prompt_field is None else (column_key(self.prompt_field),)

    @cached_property
    def meta_keys(self) -> set[str]:
        return set(map(column_key, self.meta_columns))

    def no_prompt_column(self, columns: Iterable[str]) -> str:
        field = self.prompt_field
        wanted = "prompt, messages, conversations or prompt_token_ids" if field is None else repr(field)
        return f"no column is called {wanted} (found: {listing(columns, 8) or 'none'}); name one with --prompt-field"


class Record(NamedTuple):
    where: str
    """Its place in the file, such as "line 7"."""
    fields: dict[str, Any]
    is_padded: bool = False
    """Whether it comes from Arrow, which gives every object in a column the fields of all the others, as null."""


class Verbatim(dict[str, Any]):
    """An object that was stored as JSON text. Its nulls are its own, and no padding."""


class BadRecord(NamedTuple):
    where: str
    problem: str


def column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


class Columns:
    """A record's columns by their keys. Those that nobody takes remain in `rest`, and become the job's meta."""

    def __init__(self, record: Record, options: ReadOptions) -> None:
        self.rest, self.is_padded = dict(record.fields), record.is_padded
        self.names: dict[str, list[str]] = {}
        for name in record.fields:
            if (key := column_key(name)) not in options.meta_keys:
                self.names.setdefault(key if key in options.prompt_keys else _SYNONYMS.get(key, key), []).append(name)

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


def parse_cell(text: str) -> Any:
    """The list or object that a table holds as text. Raises `ValueError`."""
    check_json(text.encode(errors="replace"))
    try:
        return json.loads(text, object_hook=Verbatim)
    except ValueError as error:
        # pandas writes a list in Python's notation. numpy's has no commas, so Python would join its strings.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(text.strip())
            if "".join(repr(value).split()) == "".join(text.split()):
                return value
        remedy = "write it as JSON, or save the data set as JSON Lines or Parquet"
        raise ValueError(f"it is not JSON ({error}); {remedy}") from None
