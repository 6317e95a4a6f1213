"""The files that a path, a folder, a glob or a URL stands for."""

import contextlib
import glob
import logging
import os
import re
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from rollq.bulk import FileError, reaching
from rollq.bulk.sources import Source, suffix_of
from rollq_schemas.blobs import filesystem
from rollq_schemas.text import listing, redact

log = logging.getLogger("rollq")

SUFFIXES = {f".{name}": name for name in ("parquet", "arrow", "jsonl", "json", "csv", "tsv")}
SUFFIXES |= {".pq": "parquet", ".feather": "arrow", ".ndjson": "jsonl", ".tab": "tsv"}
# The `datasets` library saves these beside the rows. A cache holds the rows again, after a `map` or a `filter`.
_METADATA = re.compile(r"(dataset_infos?|state)\.json|cache-\w+\.arrow")
_OTHER_DATA = re.compile(
    r"(?!licen[cs]e|readme|notice|copying|requirements).*\.(txt|xlsx?|ods|zip|tar|tgz|7z|gz|lz4|br|snappy|avro|orc|pkl)",
    re.IGNORECASE,
)


class Location(str):
    """A path or a URL, marked so that it is not taken for a prompt. `pathlib` would drop a slash of a URL."""

    def __fspath__(self) -> str:
        return str(self)


def find_files(locations: Iterable[str], output: str | None = None) -> list[Source]:
    """In the order given, and by name within a folder or a glob. `output` is never read as input."""
    found: dict[str, Source] = {}
    for location in locations:
        for source in _expand(location, output):
            if _is_within(source.name, output):
                raise FileError("the output is the input file, or holds it; write to another one")
            found.setdefault(_canonical(source.name), source)
    return list(found.values())


def _expand(location: str, output: str | None) -> list[Source]:
    if location == "-":
        if sys.stdin.isatty():
            log.info("reading prompts from the terminal, one a line; Ctrl-D ends them")
        return [Source(location, lambda: contextlib.nullcontext(sys.stdin.buffer))]
    is_remote = "://" in location
    if not is_remote:
        location = os.path.expanduser(location)
    with reaching(location) if is_remote else contextlib.nullcontext():
        system, path = filesystem(location if is_remote else os.path.abspath(location))
        # The question mark of a web address is no wildcard, and a web page is no folder.
        paths = None if location.startswith(("http://", "https://")) else _list(system, path, is_remote)
    if paths is None:
        return [Source(location, partial(system.open, path, "rb") if is_remote else lambda: open(location, "rb"))]
    name_of = system.unstrip_protocol if is_remote else str if os.path.isabs(location) else os.path.relpath
    files = [Source(name_of(one), partial(system.open, one, "rb"), _partitions(one, path)) for one in sorted(paths)]
    if any(one.endswith("/dataset_dict.json") for one in paths):
        raise FileError(f"{redact(location)} holds the splits of a data set; name the folder of each one that you want")
    files = [file for file in files if not _is_within(file.name, output)]
    # Beside other data, a text file may be a licence. In a folder of its like, it holds prompts.
    data = [file for file in files if suffix_of(file.name) in SUFFIXES]
    data = [file for file in data if not _METADATA.fullmatch(PurePosixPath(file.name).name)]
    if not data:
        data = [file for file in files if suffix_of(file.name) == ".txt"] if system.isdir(path) else files
    if not data:
        raise FileError(f"{redact(location)} has no file of prompts; rollq looks for {', '.join(SUFFIXES)} and .txt")
    left_out = sorted({*files} - {*data})
    if doubtful := [file for file in left_out if _OTHER_DATA.fullmatch(PurePosixPath(file.name).name)]:
        problem = f"{redact(location)} also holds {listing(map(str, doubtful), 5)}, whose rows would be left out"
        raise FileError(f"{problem}; name the files that you want, or a glob that matches only those")
    if left_out:
        log.warning("these files are not read as prompts: %s", listing(map(str, left_out), 5))
    return data


def _list(system: Any, path: str, is_remote: bool) -> list[str] | None:
    """Returns None for the name of a single file, even one with brackets in it."""
    system.invalidate_cache()
    if system.isdir(path):
        found = system.find(path) if is_remote else glob.glob(f"{glob.escape(path)}/**", recursive=True)
        root = path
    elif glob.has_magic(path) and not system.exists(path):
        found = system.glob(path) if is_remote else glob.glob(path, recursive=True)
        root = str(next(parent for parent in PurePosixPath(path).parents if not glob.has_magic(str(parent))))
    else:
        return None
    # Spark and Hadoop mark the files that hold no rows with an underscore.
    visible = (name for name in found if "/." not in name.removeprefix(root) and "/_" not in name.removeprefix(root))
    return [name for name in visible if not system.isdir(name)]


def _partitions(file: str, location: str) -> tuple[tuple[str, str], ...]:
    """Hive's layout, which pandas, polars and Spark write too, has a folder NAME=VALUE for each value of a column."""
    folders = PurePosixPath(file.removeprefix(os.path.commonpath([file, location]))).parent.parts
    pairs = (folder.partition("=") for folder in folders if "=" in folder)
    return tuple((name, unquote(value)) for name, _, value in pairs if value != "__HIVE_DEFAULT_PARTITION__")


def _is_within(name: str, output: str | None) -> bool:
    if output is None or "-" in (name, output):
        return False
    name, output = _canonical(name), _canonical(output)
    return name == output or name.startswith(f"{output}/")


def _canonical(name: str) -> str:
    """Two names of one file, such as a link and its target, give the same."""
    scheme, is_url, rest = name.removeprefix("file://").rpartition("://")
    return f"{scheme}://{rest.strip('/')}" if is_url else os.path.realpath(os.path.expanduser(rest))
