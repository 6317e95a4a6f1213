"""What every reader yields."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

from rollq_schemas.codec.json_limits import check_json

# A file that was copied from a chat or a README may still have its code fence, and one typed by hand a comment.
FENCE = re.compile(r"```\w*")
DECORATION = re.compile(f"{FENCE.pattern}|// .*")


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


def clean_line(line: str) -> str:
    """Strip the line's end, the byte-order mark of a file that was appended, and the end mark of DOS."""
    return line.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a")
