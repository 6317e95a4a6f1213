"""An output that a later command can go on with.

Rows are appended to a spool of JSON Lines, which becomes a shard, or the one file, when it is full or the
command is through. For a local JSON Lines file the spool is that file. A note beside the output says what made it.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec

from rollq.bulk import START_OVER, FileError, jsonl, parquet
from rollq.bulk.folders import LocalFolder, locate
from rollq.bulk.rows import Row, encode_row
from rollq_schemas.text import listing, redact

DEFAULT_SHARD_ROWS = 100_000

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_ROW_START = b'{"id":"'
_SECRET_FLAG = re.compile(r" --(hf[-_]token|api[-_]key)[ =](?!-)\S+")
_SHARD = re.compile(r"part-\d{5,}\.(jsonl|parquet)")


class Origin(msgspec.Struct, frozen=True):
    tag: str
    """The tag that the jobs have in the queue."""
    settings: dict[str, Any]
    reading: dict[str, Any] = {}
    """How the input became jobs. It may change between two commands, and then explains why a row's job has."""


class Output(Protocol):
    name: str

    def open(self, origin: Origin, overwrite: bool) -> Origin:
        """Returns the origin in force: that of an earlier command, if this one goes on with it."""

    def earlier_rows(self) -> Iterator[Row]: ...
    def keep_only(self, is_kept: Callable[[Row], bool]) -> None: ...
    def note(self, origin: Origin) -> None: ...
    def write(self, rows: Sequence[Row]) -> None: ...
    def finish(self) -> None: ...
    def close(self) -> None: ...


def make_output(target: str, shard_rows: int | None) -> Output:
    return StandardOutput() if target == "-" else FileOutput(target, shard_rows)


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    """An error of a write, unlike one of an open, does not name its file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = "make room or raise the limit, and run the same command again"
        raise FileError(f"cannot write {name} ({error.strerror or error}); {remedy}") from None


class StandardOutput:
    name = "standard output"

    def open(self, origin: Origin, overwrite: bool) -> Origin:
        return origin

    def earlier_rows(self) -> Iterator[Row]:
        return iter(())

    def keep_only(self, is_kept: Callable[[Row], bool]) -> None:
        """It has no earlier rows."""

    def note(self, origin: Origin) -> None:
        """No later command can go on with it."""

    def write(self, rows: Sequence[Row]) -> None:
        with _writing(self.name):
            sys.stdout.buffer.writelines(encode_row(row) + b"\n" for row in rows)
            sys.stdout.buffer.flush()

    def finish(self) -> None:
        """Every row was flushed as it came."""

    def close(self) -> None:
        """The stream is not ours to close."""


class FileOutput:
    def __init__(self, target: str, shard_rows: int | None) -> None:
        self.name = redact(target)
        self._folder, self._stem = locate(target)
        is_folder = target.endswith("/") or os.path.isdir(target)
        self._shard_rows = shard_rows or (DEFAULT_SHARD_ROWS if is_folder else None)
        suffix = Path(self._stem).suffix.lower()
        if not self._shard_rows and suffix not in (*_JSON_SUFFIXES, ".parquet"):
            raise FileError(f"the output {self.name} must end in .jsonl or .parquet, or in / for a folder of shards")
        if self._shard_rows and os.path.isfile(target.rstrip("/")):
            raise FileError(f"{self.name} is a file, and shards need a folder; remove it or choose another name")
        # Parquet is the default of a folder because its shards share a schema; loaders guess one for each JSON file.
        self._is_parquet = suffix not in _JSON_SUFFIXES
        self._format = parquet if self._is_parquet else jsonl
        if self._is_parquet:
            parquet.library()
        self._in_place = isinstance(self._folder, LocalFolder) and not (self._shard_rows or self._is_parquet)
        self._note = f".{self._stem}.rollq"
        self._parts: list[str] = []
        self._spooled = 0
        self._lock: IO[bytes] | None = None

    def open(self, origin: Origin, overwrite: bool) -> Origin:
        self._take_lock()
        self._parts = self._find_parts()
        has_rows = self._spool.exists() and self._spool.stat().st_size > 0
        has_rows = has_rows or (bool(self._parts) and not self._in_place)
        earlier = None if overwrite else self._read_note()
        if earlier is not None and earlier.settings == origin.settings and (has_rows or self._spool.exists()):
            if self._parts and not self._in_place and self._spool.exists() and not self._spool.stat().st_size:
                self._spool.unlink()
            return earlier
        if has_rows and not overwrite:
            if earlier is None:
                raise FileError(f"{self.name} exists, and is not from this command; {START_OVER}")
            changes = differences(earlier.settings, origin.settings)
            raise FileError(f"{self.name} was made with other settings: {changes}; {START_OVER}")
        self._spool.unlink(missing_ok=True)
        while self._parts:
            self._folder.remove(self._parts.pop())
        self.note(origin)
        self._spool.write_bytes(b"")
        return origin

    def note(self, origin: Origin) -> None:
        with _writing(self.name):
            self._scratch("new").write_bytes(msgspec.json.encode(origin))
            self._folder.put(self._scratch("new"), self._note)

    def keep_only(self, is_kept: Callable[[Row], bool]) -> None:
        """Each part is replaced as a whole, so a crash leaves it either as it was or as it should be."""
        with _writing(self.name):
            self._finish()
            for part in list(self._parts):
                has_changed, kept = False, self._scratch("kept")
                with self._folder.open(part) as file, kept.open("wb") as copy:
                    for row in self._format.read_rows(file):
                        if is_kept(row):
                            copy.write(encode_row(row) + b"\n")
                        else:
                            has_changed = True
                if not kept.stat().st_size:
                    self._folder.remove(part)
                    self._parts.remove(part)
                elif has_changed:
                    self._format.convert(kept, self._scratch("new"))
                    self._folder.put(self._scratch("new"), part)
                kept.unlink()

    def earlier_rows(self) -> Iterator[Row]:
        try:
            # The spool of a single file begins with all that the file holds.
            for part in self._parts if self._shard_rows or not self._spool.exists() else ():
                with self._folder.open(part) as file:
                    yield from self._format.read_rows(file)
            if self._spool.exists():
                yield from self._spooled_rows()
        except msgspec.DecodeError as error:
            raise FileError(f"{self.name} has a damaged row ({error}); delete that row, or add --overwrite") from None

    def write(self, rows: Sequence[Row]) -> None:
        with _writing(self.name):
            self._write(rows)

    def finish(self) -> None:
        with _writing(self.name):
            self._finish()

    def _write(self, rows: Sequence[Row]) -> None:
        if not self._shard_rows and self._parts and not self._spool.exists():
            with self._folder.open(self._stem) as file, self._scratch("new").open("wb") as copy:
                copy.writelines(encode_row(row) + b"\n" for row in self._format.read_rows(file))
            self._scratch("new").replace(self._spool)
        while rows:
            room = max(self._shard_rows - self._spooled, 1) if self._shard_rows else len(rows)
            now, rows = rows[:room], rows[room:]
            with self._spool.open("ab") as spool:
                spool.writelines(encode_row(row) + b"\n" for row in now)
            self._spooled += len(now)
            if self._shard_rows and self._spooled >= self._shard_rows:
                self._finish()

    def _finish(self) -> None:
        spool = self._spool
        if spool.exists() and spool.stat().st_size:
            part = self._stem
            if self._shard_rows:
                part += f"/part-{self._next_shard:05d}.{'parquet' if self._is_parquet else 'jsonl'}"
            self._format.convert(spool, self._scratch("new"))
            self._folder.put(self._scratch("new"), part)
            self._parts = [*self._parts, part] if self._shard_rows else [part]
        if not self._in_place:
            spool.unlink(missing_ok=True)
        self._spooled = 0

    def close(self) -> None:
        if self._lock is not None:
            for kind in ("new", "kept", "lock"):
                self._scratch(kind).unlink(missing_ok=True)
            self._lock.close()

    @property
    def _next_shard(self) -> int:
        return int(re.findall(r"\d+", self._parts[-1])[-1]) + 1 if self._parts else 0

    @property
    def _spool(self) -> Path:
        if self._in_place:
            return self._folder.scratch / self._stem
        # Spools are numbered, so that one whose shard was stored just before a crash is not stored again.
        return self._scratch(f"{self._next_shard}.partial" if self._shard_rows else "partial")

    def _scratch(self, kind: str) -> Path:
        return self._folder.scratch / f".{self._stem}.{kind}"

    def _take_lock(self) -> None:
        # Not every system that a trainer imports rollq on has this module.
        import fcntl

        self._folder.scratch.mkdir(parents=True, exist_ok=True)
        lock = self._scratch("lock").open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise FileError(f"another rollq is writing {self.name}; wait for it, or write to another file") from None
        except OSError:
            pass  # Some network file systems have no locks.
        self._lock = lock

    def _find_parts(self) -> list[str]:
        if not self._shard_rows:
            return [self._stem] if self._folder.exists(self._stem) else []
        return [f"{self._stem}/{name}" for name in sorted(self._folder.names(self._stem)) if _SHARD.fullmatch(name)]

    def _read_note(self) -> Origin | None:
        if self._folder.exists(self._note):
            with contextlib.suppress(msgspec.DecodeError), self._folder.open(self._note) as file:
                origin = msgspec.json.decode(file.read(), type=Origin)
                # The notes of earlier releases have this among the settings, and may show more of a URL.
                origin.settings.pop("drop_answer", None)
                if "worker" in origin.settings:
                    origin.settings["worker"] = without_secrets(origin.settings["worker"])
                return origin
        return None

    def _spooled_rows(self) -> Iterator[Row]:
        """Drops a last line that a crash tore, once the caller has accepted those before it."""
        with self._spool.open("r+b") as spool:
            for line in spool:
                if line.endswith(b"\n"):
                    self._spooled += 1
                    yield msgspec.json.decode(line)
                elif self._spooled or _ROW_START.startswith(line[: len(_ROW_START)]):
                    spool.truncate(spool.tell() - len(line))
                else:
                    raise FileError(f"{self.name} has rows that rollq did not write; {START_OVER}")


def without_secrets(arguments: str) -> str:
    """A worker's arguments are noted beside the output, which gets shared."""
    return _SECRET_FLAG.sub("", redact(arguments))


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    def shown(values: dict[str, Any], name: str) -> str:
        return msgspec.json.encode(values[name]).decode() if name in values else "unset"

    changed = [name for name in sorted(earlier.keys() | now.keys()) if shown(earlier, name) != shown(now, name)]
    return listing(f"{name} was {shown(earlier, name)}, now {shown(now, name)}" for name in changed)
