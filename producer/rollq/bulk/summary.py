"""How a file's jobs ended, for the closing lines and the exit status."""

import logging
from collections import Counter

from msgspec import Struct, field

from rollq_schemas.results import Failure

log = logging.getLogger("rollq")

_BAD_ROWS_SHOWN = 20


class Cause(Struct):
    """The jobs that share an error code, and the first of them."""

    count: int
    id: str
    message: str


class Summary(Struct):
    output: str = ""
    tag: str = ""
    endings: Counter[str] = field(default_factory=Counter)
    earlier: int = 0
    """Rows that were in the output before this command."""
    bad_rows: int = 0
    tokens: int = 0
    causes: dict[str, Cause] = {}
    is_partial: bool = False
    """Whether `submit` stopped before the end of its file."""
    missing: int = 0
    """Rows that were submitted, and are neither in the output nor in the queue."""

    @property
    def is_clean(self) -> bool:
        return not (self.bad_rows or self.causes or self.is_partial or self.missing)

    def reject(self, where: str, problem: str) -> None:
        self.bad_rows += 1
        if self.bad_rows <= _BAD_ROWS_SHOWN:
            log.warning("skipped %s: %s", where, problem)
        elif self.bad_rows == _BAD_ROWS_SHOWN + 1:
            log.warning("further bad rows are only counted")

    def count(self, id: str, status: str, error: Failure | None) -> None:
        self.endings[status] += 1
        if status != "done":
            error = error or Failure(status, "")
            self.causes.setdefault(error.code, Cause(0, id, error.message)).count += 1
