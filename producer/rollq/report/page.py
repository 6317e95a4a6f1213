"""The report: one HTML file that holds its charting library, the run's figures and a few groups of each step."""

import base64
import hashlib
import importlib.util
import itertools
import math
import os
import shlex
from importlib import resources
from pathlib import Path
from typing import IO, Any

import msgspec

from rollq.bulk.progress import Progress
from rollq.report.excerpts import Excerpts, pack
from rollq.report.reading import ArchiveReader, StepFile
from rollq.report.summary import MOST_POINTS, Point, Summary
from rollq.report.transcripts import TRANSCRIPT
from rollq_schemas.errors import RollqError
from rollq_schemas.text import counted, listing, printable

# With the library's 5 MB and the figures, the file stays under 20 MB.
_TRANSCRIPT_BYTES = 12_000_000
_MOST_SKIPPED = 100


def write_report(archive: ArchiveReader, output: Path, steps: range, stream: str | None, progress: Progress) -> Any:
    """Returns what the report covers. Only a few files of the archive are in memory at a time."""
    if importlib.util.find_spec("plotly") is None:
        raise RollqError("a report needs plotly: install rollq with its `report` extra")
    files, notes = _chosen(archive, steps, stream)
    partial = output.with_name(f".{output.name}.partial")
    try:
        with partial.open("wb") as page:
            about = _write(page, archive, files, notes, progress)
        os.replace(partial, output)
    except OSError as error:
        raise RollqError(f"cannot write {output} ({error.strerror}); choose another file with -o") from None
    finally:
        partial.unlink(missing_ok=True)
    return about


def _chosen(archive: ArchiveReader, steps: range, stream: str | None) -> tuple[list[StepFile], list[str]]:
    """The files of one stream by step, and what the reader should know of the others."""
    streams, notes = archive.streams, []
    if stream is None and len(streams) > 1:
        notes.append(f"This is the stream that wrote last. Choose another with --stream: {listing(streams[1:])}.")
    archive.choose(stream or streams[0])
    standing = archive.standing()
    if not (files := [file for file in standing if file.step in steps]):
        first, last = min(file.step for file in standing), max(file.step for file in standing)
        problem = f"the stream has none of these steps; it goes from {first:,} to {last:,}"
        raise RollqError(". ".join([problem, *notes]))
    every = sum(file.is_batch for file in archive.files if file.step in steps)
    if undone := every - sum(file.is_batch for file in files):
        notes.append(f"Left out: {counted(undone, 'step')} that a restore has undone.")
    return files, notes


def _write(page: IO[bytes], archive: ArchiveReader, files: list[StepFile], notes: list[str], progress: Progress) -> Any:
    from plotly.offline import get_plotlyjs

    own = resources.files(__package__)
    scripts = [get_plotlyjs().encode(), (own / "page.js").read_bytes()]
    # The page may run these two scripts, and may load or send nothing.
    hashes = b" ".join(b"'sha256-%s'" % base64.b64encode(hashlib.sha256(script).digest()) for script in scripts)
    page.write((own / "page.html").read_bytes().replace(b"SCRIPT_HASHES", hashes))

    steps = list(dict.fromkeys(file.step for file in files))
    width = math.ceil(len(steps) / MOST_POINTS)
    places = {step: index // width for index, step in enumerate(steps)}
    summary, room, count = Summary(), _TRANSCRIPT_BYTES, math.ceil(len(steps) / width)
    progress.begin("reading", len(files))
    for place, read in itertools.groupby(archive.groups(files, TRANSCRIPT), lambda found: places[found[0].step]):
        summary.points.append(Point(steps[place * width], steps[min(len(steps), (place + 1) * width) - 1]))
        excerpts = Excerpts()
        for file, table, groups in read:
            summary.add(file, groups)
            excerpts.offer(file.step, table, [(summary.environment(group[0]), group) for group in groups])
            progress.advance()
        packed = excerpts.packed(room // (count - place))
        page.write(_data(f"groups-{place}", packed))
        room -= len(packed)

    if width > 1:
        notes.append(f"Each point covers {width:,} steps. For single steps, make a report of fewer with --steps.")
    about = {
        "archive": printable(archive.name),
        "stream": files[0].stream,
        "first_step": steps[0],
        "last_step": steps[-1],
        "samples": sum(sums.get("samples", 0) for point in summary.points for sums in point.sums.values()),
        "notes": notes,
        "skipped_files": len(archive.skipped),
    }
    argument = shlex.quote(printable(archive.name))
    skipped = [f"{printable(name)}: {why}" for name, why in itertools.islice(archive.skipped.items(), _MOST_SKIPPED)]
    page.write(
        _data("run", pack(msgspec.json.encode(about | summary.as_data() | {"skipped": skipped, "argument": argument})))
    )
    page.writelines(b"<script>%s</script>\n" % script for script in scripts)
    return about


def _data(id: str, packed: bytes) -> bytes:
    return b'<script type="text/plain" id="%s">%s</script>\n' % (id.encode(), packed)
