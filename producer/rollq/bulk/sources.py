"""From a path, a URL or standard input to bytes that can be read twice, and from those to text."""

import codecs
import contextlib
import gzip
import io
import logging
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from rollq.bulk import FileError, reaching
from rollq_schemas.limits import MAX_JOB_BYTES

log = logging.getLogger("rollq")

MAX_LINE_CHARS = MAX_JOB_BYTES
TOO_LONG = f"is over the limit of {MAX_LINE_CHARS:,} characters, which no job could hold; give one prompt a row"
# Prompts shrink to a tenth or so, and to a hundredth if they mostly repeat one another.
_MAX_EXPANSION, _ANY_EXPANSION_BELOW = 200, 256 * 1024 * 1024
_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in with `zstdcat FILE | rollq ... -`",
    b"\xfd7zXZ": "compressed with xz; pipe it in with `xzcat FILE | rollq ... -`",
    b"BZh91AY": "compressed with bzip2; pipe it in with `bzcat FILE | rollq ... -`",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has an accent here and there; other scripts have whole words outside ASCII.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[A-Za-z][\x87\x88\x8e\x9a\x9f\xb3\xb9][a-z]")

NOT_UTF8 = "it is not UTF-8; save the file as UTF-8"


def has_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def peek(file: IO[bytes], size: int) -> bytes:
    head = file.read(size)
    file.seek(0)
    return head


@contextlib.contextmanager
def open_bytes(source: str) -> Iterator[IO[bytes]]:
    """Open the file so that it is seekable, and unzip it if it is gzipped."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        if source == "-":
            if sys.stdin.isatty():
                log.info("reading prompts from the terminal, one a line; Ctrl-D ends them")
            file = sys.stdin.buffer
        elif "://" in source:
            import fsspec

            with reaching(source):
                file = stack.enter_context(fsspec.open(source, "rb"))
        else:
            file = stack.enter_context(open(source, "rb"))
        if source == "-" or "://" in source or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        try:
            if peek(file, 2) == b"\x1f\x8b":
                packed, file = file, cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
                _check_expansion(packed, file)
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


def open_text(file: IO[bytes], may_be_legacy: bool) -> IO[str]:
    """Every line ends in LF. Bytes that are not UTF-8 survive, for `has_undecoded` to find."""
    encoding = _marked_encoding(peek(file, 4096))
    if encoding is None:
        encoding = _unmarked_encoding(file) if may_be_legacy else "utf-8"
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")


def _marked_encoding(head: bytes) -> str | None:
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise FileError(f"it is {what}")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(head) / 100 + 1:
        raise FileError("it is not text; rollq reads JSON Lines, JSON, CSV, TSV, Parquet and plain text")
    return None


def _unmarked_encoding(file: IO[bytes]) -> str:
    decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
    good = bad = 0
    is_western = True
    while chunk := file.read(_CHUNK):
        if not chunk.isascii():
            text = decode(chunk)
            undecoded = len(_UNDECODED.findall(text))
            bad += undecoded
            good += len(text) - len(text.encode("ascii", "ignore")) - undecoded
            is_western = is_western and not _NOT_WESTERN.search(chunk)
    file.seek(0)
    if bad <= good:
        return "utf-8"
    if good or not is_western:
        raise FileError("it is not UTF-8 or UTF-16, and its encoding cannot be told; save it as UTF-8")
    log.warning("the file is not UTF-8, so it is read as Windows-1252; if it is not that, save it as UTF-8")
    return "cp1252"
