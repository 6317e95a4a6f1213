"""The rows that an output already holds: which of them stay, and which are made again."""

from dataclasses import dataclass, field

import msgspec

from rollq.bulk import START_OVER, FileError, openai_batch
from rollq.bulk.ledger import Ledger
from rollq.bulk.output import Output
from rollq.bulk.progress import Progress
from rollq.bulk.summary import Summary
from rollq.bulk.weights import Weights
from rollq_schemas.results import Ending, Failure


class _Span(msgspec.Struct):
    version: int
    weights_id: str


class _Rollout(msgspec.Struct):
    versions: list[_Span] = []


class _Row(msgspec.Struct):
    id: str
    status: Ending
    error: Failure | None
    model: str | None
    digest: str
    rollouts: list[_Rollout] = []
    adapter: str | None = None
    adapter_version: int | None = None
    adapter_weights_id: str | None = None
    # Only the rows of a Batch file have these two.
    weights: Weights | None = None
    versions: list[int] = []

    def made_by(self) -> Weights | None:
        if spans := [(span.version, span.weights_id) for rollout in self.rollouts for span in rollout.versions]:
            return Weights(*max(spans), self.adapter, self.adapter_version, self.adapter_weights_id)
        return self.weights or (Weights(max(self.versions), None) if self.versions else None)


@dataclass
class Earlier:
    model: str | None = None
    weights: set[Weights] = field(default_factory=set)
    failed: list[str] = field(default_factory=list)
    """The ids of the rows that deserve another try, or of their jobs if those are in the queue."""
    changed: int = 0
    """The number of rows whose job is now another, or is gone from the input."""
    first_changed: str = ""


def read_earlier(output: Output, ledger: Ledger, summary: Summary, progress: Progress, *, is_whole: bool) -> Earlier:
    """Mark the rows that stay as written. A ledger that `is_whole` has an entry for every row that should exist."""
    earlier = Earlier()
    for fields in output.earlier_rows():
        try:
            row = msgspec.convert(openai_batch.as_plain_row(fields), _Row)
        except msgspec.ValidationError:
            raise FileError(f"{output.name} has rows that rollq did not write; {START_OVER}") from None
        progress.advance()
        entry = ledger.find(row.id)
        is_changed = is_whole if entry is None else entry.digest != row.digest
        # No error code shows that the row alone is at fault, because a fleet's flags can make a job invalid too.
        if row.status != "done" and entry:
            earlier.failed.append(entry.job or row.id)
        elif is_changed:
            earlier.changed, earlier.first_changed = earlier.changed + 1, earlier.first_changed or row.id
        else:
            ledger.mark_written(row.id)
            summary.count(row.id, row.status, row.error)
            summary.earlier += 1
            earlier.model = earlier.model or row.model
            if row.status == "done" and (weights := row.made_by()):
                earlier.weights.add(weights)
    return earlier


def drop_the_rest(output: Output, ledger: Ledger, earlier: Earlier) -> None:
    if earlier.failed or earlier.changed:
        output.keep_only(lambda row: ledger.is_written(openai_batch.as_plain_row(row)["id"]))
