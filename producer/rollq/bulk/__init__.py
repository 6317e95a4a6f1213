"""From a data set to a file of results. It prints nothing itself, and only `rollq.run` is public.

`sources` finds the files, `reading` turns them into records, and `prompts` makes a job of each record. `pipeline` runs
those jobs, and `output` keeps their `rows`. `run` and `tags` put these steps together for the three commands.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe, redact

START_OVER = "write to another file, or add --overwrite"


class FileError(RollqError):
    """A whole file cannot be used."""


def load_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise FileError(f"{purpose} needs pyarrow: install rollq with its `parquet` extra") from None
    return pyarrow


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn any error at a URL into a `FileError`, because each of fsspec's file systems has exceptions of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileError) or "://" not in location:
            raise
        raise FileError(f"{redact(location)} failed ({describe(error)}); check the URL and its credentials") from None
