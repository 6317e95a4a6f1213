"""From a file to bytes that can be read twice, and from those to text."""

import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from rollq.bulk import FileError, reaching
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.text import describe, redact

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


class Source(NamedTuple):
    name: str
    """A path, a URL, or - for standard input."""
    open: Callable[[], AbstractContextManager[IO[bytes]]]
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


def peek(file: IO[bytes], size: int) -> bytes:
    head = file.read(size)
    file.seek(0)
    return head


@contextlib.contextmanager
def open_bytes(source: Source) -> Iterator[IO[bytes]]:
    """Open the file so that it is seekable, and unpack it if its suffix names a compression."""
    with contextlib.ExitStack() as stack:
        is_remote = "://" in source.name
        with reaching(source.name) if is_remote else contextlib.nullcontext():
            file = stack.enter_context(source.open())
            if source.name == "-" or is_remote or not file.seekable():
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
        yield line
