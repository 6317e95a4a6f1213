"""From a file to bytes that can be read twice, and from those to text."""

import contextlib
import gzip
import io
import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, NamedTuple, cast

from rollq.bulk import FileError, reaching
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.text import redact

log = logging.getLogger("rollq")

MAX_LINE_CHARS = MAX_JOB_BYTES
TOO_LONG = f"is over the limit of {MAX_LINE_CHARS:,} characters, which no job could hold; give one prompt a row"
# Prompts shrink to a tenth or so, and to a hundredth if they mostly repeat one another.
_MAX_EXPANSION, _ANY_EXPANSION_BELOW = 200, 256 * 1024 * 1024
_CHUNK = 1 << 20
_SAMPLE_BYTES = 1 << 16
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gb18030", "big5", "cp932", "cp949")
# English with a few signs, as in arithmetic, fits every code page badly, and one of the others often wins by chance.
_LEAST_CONFIDENCE = 0.1
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in with `zstdcat FILE | rollq ... -`",
    b"\xfd7zXZ": "compressed with xz; pipe it in with `xzcat FILE | rollq ... -`",
    b"BZh91AY": "compressed with bzip2; pipe it in with `bzcat FILE | rollq ... -`",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

_NAME_IT = "save the file as UTF-8, or name its encoding with --encoding"
UNDECODED = f"it has bytes that are no text in the file's encoding; {_NAME_IT}"


class Source(NamedTuple):
    name: str
    """A path, a URL, or - for standard input."""
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    columns: tuple[tuple[str, str], ...] = ()
    """Those that a partitioned data set keeps in the names of its folders."""

    def __str__(self) -> str:
        return "standard input" if self.name == "-" else redact(self.name)


def has_undecoded(text: str) -> bool:
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


def peek(file: IO[bytes], size: int) -> bytes:
    head = file.read(size)
    file.seek(0)
    return head


@contextlib.contextmanager
def open_bytes(source: Source) -> Iterator[IO[bytes]]:
    """Open the file so that it is seekable, and unzip it if it is gzipped."""
    with contextlib.ExitStack() as stack:
        is_remote = "://" in source.name
        with reaching(source.name) if is_remote else contextlib.nullcontext():
            file = stack.enter_context(source.open())
            if source.name == "-" or is_remote or not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy, _CHUNK)
                copy.seek(0)
                file = copy
        try:
            if peek(file, 2) == b"\x1f\x8b":
                packed, file = file, cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
                _check_expansion(packed, file)
            head = peek(file, 8)
            if what := next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), None):
                raise FileError(f"it is {what}")
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FileError(f"the gzip data is damaged or cut short ({error}); fetch the file again") from None


def _check_expansion(packed: IO[bytes], unpacked: IO[bytes]) -> None:
    while unpacked.read(_CHUNK):
        if unpacked.tell() > max(_ANY_EXPANSION_BELOW, _MAX_EXPANSION * packed.tell()):
            limit = f"the limit of 256 MiB and {_MAX_EXPANSION} times its size"
            raise FileError(f"it unpacks to more than {limit}; if that is meant, unpack it first")
    unpacked.seek(0)


def lines_of(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise FileError(f"line {number} {TOO_LONG}")
        yield line


def open_text(file: IO[bytes], source: Source, encoding: str | None, is_json: bool) -> IO[str]:
    """Every line ends in LF. Bytes that do not decode survive, for `has_undecoded` to find."""
    return io.TextIOWrapper(file, encoding or _detect_encoding(file, source, is_json), "surrogateescape")


def _detect_encoding(file: IO[bytes], source: Source, is_json: bool) -> str:
    import chardet

    # Plain ASCII says nothing about the encoding, so the sample begins where the file first has something else.
    pieces = iter(partial(file.read, _SAMPLE_BYTES), b"")
    telling = next((piece + next(pieces, b"") for piece in pieces if not piece.isascii()), None)
    file.seek(0)
    # JSON is Unicode by its standard. Spreadsheets on Windows save tables and text in the code page of their language.
    candidates = _UNICODE if is_json else _UNICODE + _CODE_PAGES
    found = chardet.detect(
        telling or peek(file, _SAMPLE_BYTES), include_encodings=candidates, no_match_encoding="utf-8"
    )
    encoding = found["encoding"] or "utf-8"
    if encoding.lower() not in _UNICODE:
        encoding = encoding if found["confidence"] >= _LEAST_CONFIDENCE else "Windows-1252"
        log.warning("%s is not UTF-8, so it is read as %s; if it is not that, %s", source, encoding, _NAME_IT)
    return encoding
