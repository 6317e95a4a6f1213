"""The jobs of one command and which are written, kept on disk so that memory does not grow with a file."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple


class Entry(NamedTuple):
    id: str
    digest: str = ""
    payload: bytes = b""
    problem: str | None = None
    """Why a line of a Batch file cannot become a job. It still gets a line in the output."""
    job: str | None = None
    """The id in the queue, for a job that is there already."""


class Ledger:
    def __init__(self) -> None:
        # SQLite unlinks a nameless database at once, so not even SIGKILL leaves it behind.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE jobs (
                id TEXT UNIQUE, origin TEXT, rank REAL, digest TEXT, payload BLOB, problem TEXT, job TEXT
            );
            CREATE INDEX by_rank ON jobs (rank);
            CREATE TABLE written (id TEXT PRIMARY KEY) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add(self, entry: Entry, rank: float, origin: str = "") -> str | None:
        """If the id is taken, adds nothing and returns the origin of the entry that has it."""
        values = (entry.id, origin, rank, *entry[1:])
        if self._db.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", values).rowcount:
            return None
        return str(self._db.execute("SELECT origin FROM jobs WHERE id = ?", (entry.id,)).fetchone()[0])

    def find(self, id: str) -> Entry | None:
        """The entry without its payload."""
        row = self._db.execute("SELECT digest, job FROM jobs WHERE id = ?", (id,)).fetchone()
        return None if row is None else Entry(id, row[0], job=row[1])

    def mark_written(self, id: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO written VALUES (?)", (id,))

    def is_written(self, id: str) -> bool:
        return self._db.execute("SELECT 1 FROM written WHERE id = ?", (id,)).fetchone() is not None

    def count_unwritten(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM jobs WHERE id NOT IN (SELECT id FROM written)").fetchone()[0])

    def unwritten(self) -> Iterator[Entry]:
        """The entries that have no row yet, in order of rank."""
        query = "SELECT id, digest, payload, problem, job FROM jobs WHERE id NOT IN (SELECT id FROM written)"
        return (Entry(*row) for row in self._db.execute(f"{query} ORDER BY rank, rowid"))
