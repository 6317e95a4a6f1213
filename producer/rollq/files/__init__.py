"""The files that the command line reads and writes. Internal."""

import importlib
from typing import Any

from rollq_schemas.errors import RollqError


class FileError(RollqError):
    """A whole file cannot be used."""


def optional(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise FileError(f"{purpose} needs {module.partition('.')[0]}: install rollq with its `{extra}` extra") from None
