"""The report of an archive, and what `rollq jobs` and `rollq show` do with one."""

import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rollq.cli.command import Address, Line, Report, note, plain, spoken, table
from rollq.cli.progress import show_progress
from rollq.report.page import write_report
from rollq.report.reading import FIGURES, ArchiveReader, Sample, StepFile, mean_reward, samples_in
from rollq.report.transcripts import transcript
from rollq_schemas.errors import UnknownJob
from rollq_schemas.text import counted, listing, printable

Steps = Annotated[str | None, Option(metavar="N[-M]", help="Only this step of the archive, or these steps.")]

_IDS = ("group_id", "episode", "job")
_UNFINISHED: dict[str | None, str] = {"failed": "failed", "expired": "expired", "stale": "expired"}
_ERROR_CHARS, _TASK_CHARS = 100, 400


@dataclass
class InArchive:
    """The options that name an archive in the place of the queue."""

    archive: Annotated[
        str | None, Option("--archive", metavar="ARCHIVE", help="Read a stream's archive, and not the queue.")
    ] = None
    stream: Annotated[str | None, Option(metavar="ID", help="Only this stream of the archive.")] = None

    def open(self, at: Address) -> ArchiveReader | None:
        """The reader has only the chosen stream's files. Returns None if the queue is meant."""
        if self.archive is None:
            if self.stream is not None:
                raise ValueError("only an archive knows the streams; name it with --archive")
            return None
        if at != Address(os.environ.get("ROLLQ_REDIS") or None, os.environ.get("ROLLQ_QUEUE") or "default"):
            raise ValueError("an archive is read without Redis, so leave out --redis and --queue")
        reader = ArchiveReader(self.archive)
        if self.stream is not None:
            reader.choose(self.stream)
        return reader


def report(
    archive: Annotated[str, Argument(metavar="ARCHIVE", help="The folder or URL that a stream had as `archive`.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The HTML file.")] = Path("report.html"),
    steps: Steps = None,
    stream: Annotated[
        str | None, Option(metavar="ID", help="One of the archive's streams. By default the one that wrote last.")
    ] = None,
) -> Report:
    """Write a run's curves, failures and transcripts as one web page."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report is a web page, so its name must end in .html, unlike {output}")
    wanted = _steps(steps)
    with show_progress("listing") as progress:
        about = write_report(ArchiveReader(archive), output, wanted, stream, progress)
    covers = f"steps {about['first_step']:,} to {about['last_step']:,}, with {counted(about['samples'], 'sample')}"
    skipped = [f"Skipped: {counted(count, 'file')}."] if (count := about["skipped_files"]) else []
    return Report(about | {"output": str(output)}, [f"{output} shows {covers}.", *about["notes"], *skipped])


def list_archived(
    archive: ArchiveReader, steps: str | None, state: str | None, version: int | None, episode: str | None, limit: int
) -> Report:
    """There is a line for each job of rollouts, and for each episode."""
    wanted = _steps(steps)

    def entries() -> Iterator[dict[str, Any]]:
        for file, _, groups in archive.groups((file for file in archive.standing() if file.step in wanted), FIGURES):
            for id, samples in itertools.groupby(itertools.chain(*groups), lambda one: one.episode or one.group):
                yield _entry(id, file, list(samples))
            progress.advance()

    def is_wanted(entry: dict[str, Any]) -> bool:
        has_version = version is None or (
            entry["versions"] and entry["versions"][0] <= version <= entry["versions"][-1]
        )
        return state in (None, entry["state"]) and episode in (None, entry["id"]) and has_version

    with show_progress("files") as progress:
        found = list(itertools.islice(filter(is_wanted, entries()), limit + 1))

    def lines() -> Iterator[Line]:
        if len(streams := archive.streams) > 1:
            note(f"the archive has several streams; choose one with --stream: {listing(streams)}")
        if found:
            headers = ("ID", "STEP", "ENVIRONMENT", "STATE", "DROPPED", "REWARD", "TOKENS", "VERSION", "ERROR")
            yield table(headers, map(_listed, found[:limit]), numbers=("STEP", "REWARD", "TOKENS", "VERSION"))
        else:
            note("the archive has no such jobs or episodes")

    more = f"these are {limit:,} of more; raise --limit, or choose with --steps, --state or --version"
    return Report(found[:limit], lines(), footnote=more if len(found) > limit else None)


def _entry(id: str, file: StepFile, samples: list[Sample]) -> dict[str, Any]:
    first, error = samples[0], next((one.error for one in samples if one.error), None)
    state = _UNFINISHED.get(first.dropped, "cancelled") if first.number is None else "failed" if error else "done"
    return {
        "id": id,
        "group": first.group,
        "stream": file.stream,
        "step": file.step,
        "environment": first.environment,
        "state": state,
        "dropped": first.dropped,
        "reward": mean_reward(samples),
        "tokens": sum(one.tokens for one in samples),
        "versions": sorted({version for one in samples for version in one.versions}),
        "error": error,
    }


def _listed(entry: dict[str, Any]) -> tuple[object, ...]:
    reward = None if entry["reward"] is None else f"{entry['reward']:.4g}"
    figures = reward, f"{entry['tokens']:,}", max(entry["versions"], default=None)
    error = entry["error"] and printable(entry["error"], _ERROR_CHARS)
    return *(entry[name] for name in ("id", "step", "environment", "state", "dropped")), *figures, error


def show_archived(archive: ArchiveReader, id: str) -> Report:
    """The id of a turn's job stands for its episode. Of a step that was made twice, the later one is shown."""
    with show_progress("files") as progress:
        for file in reversed(archive.files):
            ids = archive.read(file.name, _IDS)
            at = [] if ids is None else [column.to_pylist() for column in ids.columns if column.index(id).as_py() >= 0]
            if at and (whole := archive.read(file.name)) is not None:
                break
            progress.advance()
        else:
            where = f"the archive has no group, episode or job {id!r} in stream {listing(archive.streams)}"
            raise UnknownJob(f"{where}; see `rollq jobs --archive`")
    samples = [sample for sample in samples_in(whole) if any(at[0][row] == id for row in sample.rows)]
    rows = [whole.take(sample.rows).to_pylist() for sample in samples]

    def lines() -> Iterator[Line]:
        first = samples[0]
        fate = f"dropped as {first.dropped}" if first.dropped else "trained on"
        facts = filter(None, [f"step {file.step}", first.environment, fate])
        yield plain(f"group {first.group}: {', '.join(facts)}", "bold")
        yield from [f"task: {printable(meta, _TASK_CHARS)}"] if (meta := rows[0][0]["meta"]) else []
        for told in map(transcript, samples, rows):
            yield from ("", plain(told.title, "bold"))
            yield from [plain(f"cause: {told.error}", "red")] if told.error else []
            yield from (f"{name}: {text}" for name, text in told.notes)
            yield from spoken(told.parts, sys.maxsize)

    return Report([row for own in rows for row in own], lines())


def _steps(text: str | None) -> range:
    if text is None:
        return range(sys.maxsize)
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text)) or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"--steps takes a step or a range of them, such as 400 or 400-450, and not {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
