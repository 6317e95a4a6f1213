"""From a data set to a file of results. It prints nothing itself. Only `rollq.run` is public."""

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
def reaching(url: str) -> Iterator[None]:
    """Each of fsspec's file systems has exceptions of its own."""
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        raise FileError(f"{redact(url)} failed ({describe(error)}); check the URL and its credentials") from None
