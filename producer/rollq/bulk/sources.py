"""From a path, a folder, a glob or a URL to files, and from a file to bytes or text that can be read twice."""

import contextlib
import glob
import io
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, AnyStr, NamedTuple
from urllib.parse import unquote

from rollq.bulk import FileError, reaching
from rollq_schemas.blobs import filesystem
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.text import describe, listing, redact

log = logging.getLogger("rollq")

SUFFIXES = {f".{name}": name for name in ("parquet", "arrow", "jsonl", "json", "csv", "tsv")}
SUFFIXES |= {".pq": "parquet", ".feather": "arrow", ".ndjson": "jsonl", ".tab": "tsv"}
# The `datasets` library saves these beside the rows. A cache holds the rows again, after a `map` or a `filter`.
_METADATA = re.compile(r"(dataset_infos?|state)\.json|cache-\w+\.arrow")
_OTHER_DATA = re.compile(
    r"(?!licen[cs]e|readme|notice|copying|requirements).*\.(txt|xlsx?|ods|zip|tar|tgz|7z|gz|lz4|br|snappy|avro|orc|pkl)",
    re.IGNORECASE,
)
MAX_LINE_CHARS = MAX_JOB_BYTES
TOO_LONG = f"is over the limit of {MAX_LINE_CHARS:,} characters, which no job could hold; give one prompt a row"
NAME_THE_ENCODING = "mend it or save the file as UTF-8, or name its encoding with --encoding, such as cp1252"
# Prompts shrink to a tenth or so, and to a hundredth if they mostly repeat one another.
_MAX_EXPANSION, _ANY_EXPANSION_BELOW = 200, 256 * 1024 * 1024
_CHUNK = 1 << 20
# zstd's decoder takes no bound on its output, and this much input gives at most 32 MiB.
_ZSTD_CHUNK = 1024
# A zip archive is not among these, because fsspec would read only its first file.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd"}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Location(str):
    """A path or a URL, marked so that it is not taken for a prompt. `pathlib` would drop a slash of a URL."""

    def __fspath__(self) -> str:
        return str(self)


class Source(NamedTuple):
    name: str
    """A path, a URL, or - for standard input."""
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    columns: tuple[tuple[str, str], ...] = ()
    """Those that a partitioned data set keeps in the names of its folders."""

    def __str__(self) -> str:
        return "standard input" if self.name == "-" else redact(self.name)


def file_name(location: str) -> PurePosixPath:
    """The last part of a path. Nothing of a URL's login, host or query is in it."""
    if "://" in location:
        address = re.split("[?#]" if location.startswith("http") else "[?]", location)[0]
        location = address.rpartition("://")[2].partition("/")[2].rpartition("@")[2]
    return PurePosixPath(PurePosixPath(location).name)


def suffix_of(location: str) -> str:
    """The suffix that names the format, which comes before that of a compression."""
    name = file_name(location)
    return (name.with_suffix("") if name.suffix.lower() in _COMPRESSIONS else name).suffix.lower()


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
    with reaching(location):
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
    # Text files count as prompts only where there is no other data, since one beside data may be a licence.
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


def peek(file: IO[AnyStr], size: int) -> AnyStr:
    head = file.read(size)
    file.seek(0)
    return head


@contextlib.contextmanager
def open_bytes(source: Source) -> Iterator[IO[bytes]]:
    """Open the file so that it is seekable, and unpack it if its suffix names a compression."""
    with contextlib.ExitStack() as stack:
        with reaching(source.name):
            file = stack.enter_context(source.open())
            if source.name == "-" or "://" in source.name or not file.seekable():
                shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()), _CHUNK)
                file.seek(0)
        # Parquet compresses its own pages, and people name such a file data.parquet.gz.
        if (compression := _COMPRESSIONS.get(file_name(source.name).suffix.lower())) and peek(file, 4) != b"PAR1":
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            for piece in _unpacked(packed, compression):
                file.write(piece)
                if file.tell() > max(_ANY_EXPANSION_BELOW, _MAX_EXPANSION * packed.tell()):
                    limit = f"the limit of 256 MiB and {_MAX_EXPANSION} times its size"
                    raise FileError(f"it unpacks to more than {limit}; if that is meant, unpack it first")
            file.seek(0)
        yield file


def _unpacked(packed: IO[bytes], compression: str) -> Iterator[bytes]:
    from fsspec.compression import compr

    try:
        if compression == "zstd":
            yield from _zstd_pieces(packed)
        else:
            with compr[compression](packed, mode="r") as file:
                yield from iter(lambda: file.read(_CHUNK), b"")
    except Exception as error:
        # Each compression has exceptions of its own.
        problem = f"the {compression} data is damaged or cut short ({describe(error)})"
        raise FileError(f"{problem}; fetch the file again") from None


def _zstd_pieces(packed: IO[bytes]) -> Iterator[bytes]:
    """The reader that fsspec takes from zstandard ends without an error where a file is cut short."""
    import zstandard

    frame = None
    while data := (frame and frame.unused_data) or packed.read(_ZSTD_CHUNK):
        if frame is None or frame.eof:
            frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        yield frame.decompress(data)
    if frame and not frame.eof:
        raise EOFError("it ends within a frame")


def open_text(file: IO[bytes], encoding: str | None) -> IO[str]:
    """The text, once all of it is known to decode. Every line ends in LF."""
    # Despite its module, this function only tells the forms of Unicode apart, by their byte-order marks.
    encoding = encoding or json.detect_encoding(peek(file, 4))
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    number = 1
    for piece in iter(lambda: text.read(_CHUNK), ""):
        if not piece.isascii() and (byte := _ESCAPED_BYTE.search(piece)):
            before = piece[: byte.start()].split("\n")
            place = f"line {number + len(before) - 1} has a byte after {before[-1][-20:]!r}"
            raise FileError(f"{place} that is not {encoding.removesuffix('-sig')}; {NAME_THE_ENCODING}")
        number += piece.count("\n")
    text.seek(0)
    return text


def lines_of(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise FileError(f"line {number} {TOO_LONG}")
        yield clean_line(line)


def clean_line(line: str) -> str:
    """Strip the line's end, the byte-order mark of a file that was appended, and the end mark of DOS."""
    return line.removesuffix("\n").removeprefix("\ufeff").removesuffix("\x1a")
