"""`run`, `submit` and `collect`: their options, and their last words."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from rollq.bulk import run as bulk
from rollq.bulk import tags
from rollq.bulk.output import DEFAULT_SHARD_ROWS, Output, make_output
from rollq.bulk.pipeline import MAX_TAG_BYTES, Pipeline
from rollq.bulk.progress import Summary
from rollq.bulk.prompts import job_template
from rollq.bulk.records import Format, ReadOptions
from rollq.bulk.sources import Location
from rollq.cli.command import LONG_OUTAGE_SECONDS, Address, Line, QueueName, Report, plain
from rollq.cli.progress import progress_listener
from rollq.client.controls import checked_name
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Sampling
from rollq_schemas.limits import MAX_INT32, MAX_SAMPLES
from rollq_schemas.text import counted

_PROMPTS = "Files, folders, globs or URLs of JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text; - is standard input."
_CAUSES_SHOWN = 8

Tag = Annotated[
    str | None,
    Option("--tag", metavar="TAG", help="Names the jobs. By default from the file, the settings and the weights."),
]
Target = Annotated[
    str, Option("--output", "-o", metavar="PATH", help="A .jsonl or .parquet file, a folder/, an fsspec URL, or -.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Start over instead of going on with the output.")]
ShardRows = Annotated[
    int | None, Option(min=1, metavar="N", help=f"Write a folder of shards. For a folder/, {DEFAULT_SHARD_ROWS:,}.")
]


@dataclass
class ReadingOptions:
    prompt_field: Annotated[str | None, Option(metavar="COLUMN", help="The column that holds the prompt.")] = None
    chat: Annotated[bool, Option("--chat", help="Send each text prompt as a user's chat message.")] = False
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system message of chats that have none. It implies --chat.")
    ] = None
    drop_answer: Annotated[
        bool, Option("--drop-answer/--keep-answer", help="Move the answer that ends a chat to meta, or send it too.")
    ] = True
    meta_columns: Annotated[
        list[str] | None,
        Option("--meta-column", metavar="COLUMN", help="It is only data, whatever its name. May be repeated."),
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="That of text files, such as cp1251. By default Unicode.")
    ] = None
    format: Annotated[Format | None, Option(help="That of the files. By default their suffixes name it.")] = None


@dataclass
class JobOptions:
    prompt_text: Annotated[bool, Option("--prompt-text", help="Also write each prompt as the model saw it.")] = False
    n: Annotated[int, Option("--n", "-n", min=1, max=MAX_SAMPLES, metavar="N", help="Rollouts per prompt.")] = 1
    max_tokens: Annotated[int | None, Option(metavar="N", help="By default the context that is left.")] = None
    temperature: Annotated[float | None, Option(metavar="X", help="By default 1; 0 is greedy.")] = None
    top_p: Annotated[float | None, Option(metavar="X", help="By default 1.")] = None
    top_k: Annotated[int | None, Option(metavar="N", help="By default all tokens.")] = None
    seed: Annotated[int | None, Option(metavar="N", help="Makes the samples repeatable.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Ends a rollout. May be repeated.")] = None
    sampling: Annotated[
        str, Option("--sampling", metavar="JSON", show_default=False, help='Any other setting: {"min_p": 0.05}.')
    ] = "{}"
    experts: Annotated[
        bool | None,
        Option("--experts/--no-experts", help="Require or omit expert indices. By default, if there are any."),
    ] = None
    adapter: Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter that the queue has loaded.")] = None
    priority: Annotated[int, Option(min=-MAX_INT32, max=MAX_INT32, metavar="N", help="Lower runs first.")] = 0

    def as_arguments(self) -> dict[str, Any]:
        """The options as `rollq.run` takes them, with all sampling settings in one."""
        try:
            given = msgspec.json.decode(self.sampling, type=dict)
        except msgspec.DecodeError as error:
            raise InvalidJob(f'--sampling takes a JSON object, such as {{"min_p": 0.05}}: {error}') from None
        given |= {k: v for k, v in vars(self).items() if k in Sampling.__struct_fields__ and v not in (None, [])}
        others = {name: value for name, value in vars(self).items() if name not in Sampling.__struct_fields__}
        try:
            return others | {"sampling": msgspec.convert(given, Sampling, str_keys=True)}
        except msgspec.ValidationError as error:
            raise InvalidJob(f"a setting is not valid: {str(error).replace('$.', '')}") from None


def run(
    prompts: Annotated[str, Argument(metavar="PROMPTS...", help=_PROMPTS)],
    target: Target,
    more: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="Start a worker with this model, and take rollouts of no other."),
    ] = None,
    engine: Annotated[bulk.Engine, Option(help="sim starts a simulated worker, which needs no model.")] = "vllm",
    redis: Annotated[
        str | None, Option(envvar="ROLLQ_REDIS", metavar="URL", help="A fleet's Redis. By default a private one.")
    ] = None,
    queue: QueueName = "default",
    *,
    reading: ReadingOptions,
    options: JobOptions,
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
    redo_changed: Annotated[
        bool, Option("--redo-changed", help="Replace the results whose input rows have changed or gone.")
    ] = False,
) -> Report:
    """Generate rollouts for files of prompts.

    After an interruption, the same command does only what is missing.
    """
    # The parser drops the lone --, so only the command line itself tells the files from vLLM's flags.
    words = [prompts, *(more or ())]
    files = max(1, len(words) - (len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0))
    with progress_listener() as listener:
        summary = bulk.run(
            list(map(Location, words[:files])),
            target,
            model=model,
            engine=engine,
            engine_flags=words[files:],
            redis=redis,
            queue=queue,
            shard_rows=shard_rows,
            overwrite=overwrite,
            redo_changed=redo_changed,
            on_progress=listener,
            **vars(reading),
            **options.as_arguments(),
        )
    return _report(summary)


def submit(
    prompts: Annotated[list[str], Argument(metavar="PROMPTS...", help=_PROMPTS)],
    at: Address,
    *,
    tag: Tag = None,
    reading: ReadingOptions,
    options: JobOptions,
) -> Report:
    """Queue files of prompts, and print their tag.

    `rollq collect TAG` fetches the results. Submitting the same again adds only what is missing.
    """
    if tag is not None and (len(checked_name("--tag", tag).encode()) > MAX_TAG_BYTES or ":" in tag):
        raise ValueError(f"--tag must be at most {MAX_TAG_BYTES} bytes, without a colon")
    with progress_listener() as listener, contextlib.closing(Pipeline(Output(), listener)) as pipeline:
        pipeline.read([*map(Location, prompts)], job_template(**options.as_arguments()), ReadOptions(**vars(reading)))
        counts = at.on_queue(lambda queue: tags.submit(pipeline, queue, tag), LONG_OUTAGE_SECONDS)
    tag, bad_rows = pipeline.summary.tag, pipeline.summary.bad_rows
    known = f", {counts['known']:,} already there" if counts["known"] else ""
    bad = f", {counted(bad_rows, 'bad row')} skipped" if bad_rows else ""
    remark = f"{counted(counts['new'], 'job')} submitted{known}{bad}; for `rollq collect`, the tag is:"
    data = {"tag": tag, "new": counts["new"], "already_there": counts["known"], "bad_rows": bad_rows}
    return Report(data, [tag], failed=bad_rows > 0, remarks=[remark])


def collect(
    tag: Annotated[str, Argument(metavar="TAG", help="What `rollq submit` printed, or the tag of jobs from Python.")],
    target: Target,
    at: Address,
    shard_rows: ShardRows = None,
    overwrite: Overwrite = False,
) -> Report:
    """Wait for submitted jobs and write their results."""
    with (
        progress_listener() as listener,
        contextlib.closing(Pipeline(make_output(target, shard_rows), listener)) as pipeline,
        pipeline.resumable(leaves_jobs=False),
    ):
        at.on_queue(lambda queue: tags.collect(pipeline, queue, tag, overwrite), LONG_OUTAGE_SECONDS)
    return _report(pipeline.summary)


def _report(summary: Summary) -> Report:
    """It has no text, because standard output may hold the rows."""
    return Report(summary, [], failed=not summary.is_clean, remarks=_in_words(summary))


def _in_words(summary: Summary) -> Iterator[Line]:
    parts = [f"{summary.endings['done']:,} done"]
    parts += (f"{count:,} {status}" for status, count in summary.endings.items() if status != "done")
    if summary.bad_rows:
        parts.append(f"{counted(summary.bad_rows, 'bad row')} skipped")
    if summary.missing:
        parts.append(f"{summary.missing:,} missing")
    before = f" ({summary.earlier:,} from before)" if summary.earlier else ""
    yield plain(f"{summary.output}: {', '.join(parts)}{before}", "green" if summary.is_clean else "yellow")
    for code, cause in sorted(summary.causes.items(), key=lambda item: -item[1].count)[:_CAUSES_SHOWN]:
        yield f"  {cause.count:,} {code}, such as id {cause.id}: {cause.message}"
    if summary.missing:
        gone = "they were purged, read before and forgotten, or lost"
        yield f"  Redis no longer holds the missing rows' jobs: {gone}; submit the file again, and then collect it"
    if summary.is_partial:
        yield "  `rollq submit` stopped before the end of its file; run it again, and then this command"
