"""An output that a later command can go on with.

Rows are appended to a local spool of JSON Lines. The spool becomes a part, which is a shard or the one file, when it is
full or the command is through. For a local JSON Lines file the spool is that file. Parts are only ever replaced whole.
A note beside the output says what made it.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from rollq.bulk import START_OVER, FileError, load_pyarrow, reaching
from rollq.bulk.rows import Row, encode_row, read_rows, spool_to_jsonl, spool_to_parquet
from rollq_schemas.blobs import filesystem, list_names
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
    """The options with which the input was read. They only serve to explain why a row now gives a different job."""


class Output:
    """Standard output, which no later command can go on with."""

    target, name, is_parquet = "-", "standard output", False

    def open(self, origin: Origin, overwrite: bool) -> Origin:
        """Changes no row yet. Returns the origin in force: an earlier command's, if this one goes on with it."""
        return origin

    def earlier_rows(self) -> Iterator[Row]:
        return iter(())

    def begin(self, origin: Origin, is_kept: Callable[[Row], bool] | None) -> None:
        """Get ready to write, once nothing can refuse the command. Without `is_kept`, all earlier rows stay."""

    def write(self, rows: Sequence[Row]) -> None:
        with self._writing():
            sys.stdout.buffer.writelines(encode_row(row) + b"\n" for row in rows)
            sys.stdout.buffer.flush()

    def finish(self) -> None:
        """Put all written rows where the user looks for them."""

    def close(self) -> None:
        """Release the lock, so that another command can open the output."""

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """An error of a write, unlike one of an open, does not name its file."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            remedy = "make room or raise the limit, and run the same command again"
            raise FileError(f"cannot write {self.name} ({error.strerror or error}); {remedy}") from None


class FileOutput(Output):
    """A file or a folder of shards, here or at an fsspec URL."""

    def __init__(self, target: str, shard_rows: int | None) -> None:
        self.name, self._is_local = redact(target), "://" not in target
        location = str(Path(target).expanduser().resolve()) if self._is_local else target.rstrip("/")
        parent, _, self._stem = location.rpartition("/")
        if parent.endswith(":/") or not self._stem:
            raise FileError(f"name a file or a folder inside {self.name}")
        with reaching(target):
            self._files, root = filesystem(parent or "/")
        self.target, self._path, self._note = location, f"{root}/{self._stem}", f"{root}/.{self._stem}.rollq"
        # Unfinished files wait in a local folder that the next command finds again.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollq")
        self._waiting = Path(root) if self._is_local else cache / hashlib.sha256(parent.encode()).hexdigest()[:16]
        is_folder = target.endswith("/") or os.path.isdir(location)
        self._shard_rows = shard_rows or (DEFAULT_SHARD_ROWS if is_folder else None)
        suffix = Path(self._stem).suffix.lower()
        if not self._shard_rows and suffix not in (*_JSON_SUFFIXES, ".parquet"):
            raise FileError(f"the output {self.name} must end in .jsonl or .parquet, or in / for a folder of shards")
        if self._shard_rows and os.path.isfile(location):
            raise FileError(f"{self.name} is a file, and shards need a folder; remove it or choose another name")
        # Parquet is the default of a folder because its shards share a schema; loaders guess one for each JSON file.
        self.is_parquet = suffix not in _JSON_SUFFIXES
        if self.is_parquet:
            load_pyarrow("Parquet")
        self._in_place = self._is_local and not (self._shard_rows or self.is_parquet)
        self._parts: list[str] = []
        self._spooled = 0
        self._earlier: Origin | None = None
        self._lock: IO[bytes] | None = None

    def open(self, origin: Origin, overwrite: bool) -> Origin:
        self._take_lock()
        if not self._in_place and self._call("exists", self._path):
            with reaching(self.target):
                names = sorted(filter(_SHARD.fullmatch, list_names(self.target))) if self._shard_rows else None
            self._parts = [self._path] if names is None else [f"{self._path}/{name}" for name in names]
        if overwrite:
            return origin
        has_rows, earlier = self._has_spooled_rows or bool(self._parts), self._read_note()
        # An empty spool is left by a command that was stopped early, and its jobs may be in the queue.
        if earlier is not None and earlier.settings == origin.settings and (has_rows or self._spool.exists()):
            self._earlier = earlier
        elif has_rows:
            if earlier is None:
                raise FileError(f"{self.name} exists, and is not from this command; {START_OVER}")
            changes = differences(earlier.settings, origin.settings)
            raise FileError(f"{self.name} was made with other settings: {changes}; {START_OVER}")
        return self._earlier or origin

    def earlier_rows(self) -> Iterator[Row]:
        if self._earlier is None:
            return
        try:
            # The spool of a single file begins with all that the file holds.
            for part in self._parts if self._shard_rows or not self._has_spooled_rows else ():
                yield from self._rows_of(part)
            if self._spool.exists():
                yield from self._spooled_rows()
        except msgspec.DecodeError as error:
            raise FileError(f"{self.name} has a damaged row ({error}); delete that row, or add --overwrite") from None

    def begin(self, origin: Origin, is_kept: Callable[[Row], bool] | None) -> None:
        with self._writing():
            if self._earlier is None:
                self._spool.unlink(missing_ok=True)
                while self._parts:
                    self._call("rm_file", self._parts.pop())
            elif is_kept is not None:
                self.finish()
                for part in list(self._parts):
                    self._filter(part, is_kept)
            if origin != self._earlier:
                self._scratch("new").write_bytes(msgspec.json.encode(origin))
                self._put(self._note)
            if self._earlier is None:
                # This comes last, because the next command takes an empty spool to mean that the note is in force.
                self._spool.write_bytes(b"")

    def write(self, rows: Sequence[Row]) -> None:
        with self._writing():
            if not self._shard_rows and self._parts and not self._has_spooled_rows:
                self._copy_rows(self._path, lambda _: True)
                self._scratch("kept").replace(self._spool)
            while rows:
                room = max(self._shard_rows - self._spooled, 1) if self._shard_rows else len(rows)
                now, rows = rows[:room], rows[room:]
                with self._spool.open("ab") as spool:
                    spool.writelines(encode_row(row) + b"\n" for row in now)
                self._spooled += len(now)
                if self._shard_rows and self._spooled >= self._shard_rows:
                    self.finish()

    def finish(self) -> None:
        spool, shard = self._spool, f"part-{self._next_shard:05d}.{'parquet' if self.is_parquet else 'jsonl'}"
        with self._writing():
            if self._has_spooled_rows:
                self._parts = [*self._parts, f"{self._path}/{shard}"] if self._shard_rows else [self._path]
                self._store(spool, self._parts[-1])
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
        return int(re.findall(r"\d+", self._parts[-1])[-1]) + 1 if self._shard_rows and self._parts else 0

    @property
    def _spool(self) -> Path:
        if self._in_place:
            return self._waiting / self._stem
        # Spools are numbered, so that one whose shard was stored just before a crash is not stored again.
        return self._scratch(f"{self._next_shard}.partial" if self._shard_rows else "partial")

    @property
    def _has_spooled_rows(self) -> bool:
        return self._spool.exists() and self._spool.stat().st_size > 0

    def _scratch(self, kind: str) -> Path:
        return self._waiting / f".{self._stem}.{kind}"

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        with reaching(self.target):
            return getattr(self._files, method)(*arguments, **options)

    def _rows_of(self, part: str) -> Iterator[Row]:
        with self._call("open", part, "rb") as file:
            yield from read_rows(file, self.is_parquet)

    def _copy_rows(self, part: str, is_kept: Callable[[Row], bool]) -> None:
        with self._scratch("kept").open("wb") as copy:
            copy.writelines(encode_row(row) + b"\n" for row in self._rows_of(part) if is_kept(row))

    def _filter(self, part: str, is_kept: Callable[[Row], bool]) -> None:
        if not all(map(is_kept, self._rows_of(part))):
            self._copy_rows(part, is_kept)
            if self._scratch("kept").stat().st_size:
                self._store(self._scratch("kept"), part)
            else:
                self._call("rm_file", part)
                self._parts.remove(part)

    def _store(self, spool: Path, part: str) -> None:
        (spool_to_parquet if self.is_parquet else spool_to_jsonl)(spool, self._scratch("new"))
        self._put(part)

    def _put(self, path: str) -> None:
        """Move the scratch file "new" to `path`. A reader sees all of it or none, as a store ensures by itself."""
        new = self._scratch("new")
        self._call("makedirs", path.rpartition("/")[0], exist_ok=True)
        if self._is_local:
            with new.open("rb") as file:
                os.fsync(file.fileno())
            new.replace(path)
        else:
            self._call("put_file", str(new), path)

    def _take_lock(self) -> None:
        # Not every system that a trainer imports rollq on has this module.
        import fcntl

        self._waiting.mkdir(parents=True, exist_ok=True)
        lock = self._scratch("lock").open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise FileError(f"another rollq is writing {self.name}; wait for it, or write to another file") from None
        except OSError:
            pass  # Some network file systems have no locks.
        self._lock = lock

    def _read_note(self) -> Origin | None:
        if self._call("exists", self._note):
            with contextlib.suppress(msgspec.DecodeError):
                origin = msgspec.json.decode(self._call("cat_file", self._note), type=Origin)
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


def make_output(target: str, shard_rows: int | None) -> Output:
    if shard_rows is not None and not (isinstance(shard_rows, int) and shard_rows > 0):
        raise ValueError(f"shard_rows must be a positive integer, not {shard_rows!r}")
    return Output() if target == "-" else FileOutput(target, shard_rows)


def without_secrets(arguments: str) -> str:
    """A worker's arguments are noted beside the output, which gets shared."""
    return _SECRET_FLAG.sub("", redact(arguments))


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    def shown(values: dict[str, Any], name: str) -> str:
        return msgspec.json.encode(values[name]).decode() if name in values else "unset"

    changed = [name for name in sorted(earlier.keys() | now.keys()) if shown(earlier, name) != shown(now, name)]
    return listing(f"{name} was {shown(earlier, name)}, now {shown(now, name)}" for name in changed)
