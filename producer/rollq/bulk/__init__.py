"""From a data set to a file of results. It prints nothing itself, and only `rollq.run` is public.

`sources` finds the files, `reading` turns them into records, and `prompts` makes a job of each record. `pipeline` runs
those jobs, and `output` keeps their `rows`. `run` and `tags` put these steps together for the three commands.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe, redact

START_OVER = "write to another file, or add --overwrite"


class FileError(RollqError):
    """A whole file cannot be used."""


def optional(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise FileError(f"{purpose} needs {module.partition('.')[0]}: install rollq with its `{extra}` extra") from None


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn any error at a URL into a `FileError`, because each of fsspec's file systems has exceptions of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileError) or "://" not in location:
            raise
        raise FileError(f"{redact(location)} failed ({describe(error)}); check the URL and its credentials") from None
