"""What `run` and `collect` share: the options of an output, and the last words about it."""

from typing import Annotated

import typer
from typer import Option

from rollq.bulk.output import DEFAULT_SHARD_ROWS
from rollq.bulk.summary import Summary
from rollq.cli.terminal import note, print_json
from rollq_schemas.text import counted

Target = Annotated[
    str, Option("--output", "-o", metavar="PATH", help="A .jsonl or .parquet file, a folder/, an fsspec URL, or -.")
]
_CAUSES_SHOWN = 8
Overwrite = Annotated[bool, Option("--overwrite", help="Start over instead of going on with the output.")]
ShardRows = Annotated[
    int | None, Option(min=1, metavar="N", help=f"Write a folder of shards. For a folder/, {DEFAULT_SHARD_ROWS:,}.")
]


def report(summary: Summary, as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        _in_words(summary)
    raise typer.Exit(0 if summary.is_clean else 1)


def _in_words(summary: Summary) -> None:
    parts = [f"{summary.endings['done']:,} done"]
    parts += (f"{count:,} {status}" for status, count in summary.endings.items() if status != "done")
    if summary.bad_rows:
        parts.append(f"{counted(summary.bad_rows, 'bad row')} skipped")
    if summary.missing:
        parts.append(f"{summary.missing:,} missing")
    before = f" ({summary.earlier:,} from before)" if summary.earlier else ""
    note(f"{summary.output}: {', '.join(parts)}{before}", "green" if summary.is_clean else "yellow")
    for code, cause in sorted(summary.causes.items(), key=lambda item: -item[1].count)[:_CAUSES_SHOWN]:
        note(f"  {cause.count:,} {code}, such as id {cause.id}: {cause.message}")
    if summary.missing:
        gone = "they were purged, read before and forgotten, or lost"
        note(f"  Redis no longer holds the missing rows' jobs: {gone}; submit the file again, and then collect it")
    if summary.is_partial:
        note("  `rollq submit` stopped before the end of its file; run it again, and then this command")
