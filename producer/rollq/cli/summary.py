"""How a file's jobs ended, for the closing lines and the exit status."""

from collections import Counter

from msgspec import Struct, field

from rollq.cli.terminal import counted, note, print_json
from rollq_schemas.results import Failure

_BAD_ROWS_SHOWN = 20
_CAUSES_SHOWN = 8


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

    @property
    def is_clean(self) -> bool:
        return not (self.bad_rows or self.causes or self.is_partial)

    def reject(self, where: str, problem: str) -> None:
        self.bad_rows += 1
        if self.bad_rows <= _BAD_ROWS_SHOWN:
            note(f"skipped {where}: {problem}", "yellow")
        elif self.bad_rows == _BAD_ROWS_SHOWN + 1:
            note("further bad rows are only counted", "yellow")

    def count(self, id: str, status: str, error: Failure | None) -> None:
        self.endings[status] += 1
        if status != "done":
            error = error or Failure(status, "")
            self.causes.setdefault(error.code, Cause(0, id, error.message)).count += 1

    def report(self, as_json: bool) -> None:
        if as_json:
            print_json(self)
            return
        parts = [f"{self.endings['done']:,} done"]
        parts += (f"{count:,} {status}" for status, count in self.endings.items() if status != "done")
        if self.bad_rows:
            parts.append(f"{counted(self.bad_rows, 'bad row')} skipped")
        before = f" ({self.earlier:,} were there already)" if self.earlier else ""
        note(f"{self.output}: {', '.join(parts)}{before}", "green" if self.is_clean else "yellow")
        for code, cause in sorted(self.causes.items(), key=lambda item: -item[1].count)[:_CAUSES_SHOWN]:
            note(f"  {cause.count:,} {code}, such as id {cause.id}: {cause.message}")
        if self.is_partial:
            note("  `rollq submit` stopped before the end of its file; run it again, and then this command")
