"""Brings the cause of a failed start from vLLM's processes to the worker. vLLM itself only logs it."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rollq_schemas.text import describe

_FILE = "ROLLQ_START_ERROR_FILE"


class EngineStartError(Exception):
    pass


class _FirstError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Later errors only follow from the first. Once the engine has started, the file's folder is gone.
        if record.exc_info and record.exc_info[1]:
            with contextlib.suppress(OSError), open(os.environ[_FILE], "x", errors="replace") as file:
                file.write(describe(record.exc_info[1]))


def report_the_first_error() -> None:
    """Call this in each of vLLM's worker processes."""
    if _FILE in os.environ:
        logging.getLogger("vllm").addHandler(_FirstError(logging.ERROR))


@contextlib.contextmanager
def with_the_cause() -> Iterator[None]:
    """Put this around an engine's start."""
    with tempfile.TemporaryDirectory(prefix="rollq-start-") as folder:
        file = Path(folder, "error")
        os.environ[_FILE] = str(file)
        try:
            yield
        except Exception as error:
            raise EngineStartError(file.read_text() if file.exists() else describe(error)) from error
