"""The calls that a simulator has answered, kept durably in SQLite.

A journal belongs to a function, its `version` and the names of its arguments. Bounds, limits and seeds only decide
which calls a run asks for.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

Arguments = dict[str, Any]
Outputs = dict[str, Any]


class Journal:
    def __init__(self, path: str | os.PathLike[str], version: str, arguments: Sequence[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        with self._reporting():
            self._database = sqlite3.connect(path, timeout=600)
        try:
            with self._reporting():
                self._order = self._open(version, list(arguments))
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            wrong_file = error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
            raise (ValueError if wrong_file else OSError)(f"cannot use the journal {self.path}: {error}") from None

    def _open(self, version: str, arguments: list[str]) -> list[str]:
        """Makes or checks the tables, and gives the order in which this file's keys name the arguments."""
        execute = self._database.execute
        with self._database:
            execute("BEGIN IMMEDIATE")
            if not execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                execute("CREATE TABLE about (format INTEGER, problem TEXT)")
                execute("CREATE TABLE calls (arguments TEXT PRIMARY KEY, outcome TEXT) WITHOUT ROWID")
                execute("INSERT INTO about VALUES (?, ?)", (FORMAT_VERSION, json.dumps({"version": version})))
        written_by, about = execute("SELECT format, problem FROM about").fetchone()
        first = execute("SELECT arguments FROM calls LIMIT 1").fetchone()
        order = list(json.JSONDecoder().raw_decode(first[0])[0]) if first else arguments
        cause = None
        if written_by > FORMAT_VERSION:
            cause = f"its format version {written_by} is newer than {FORMAT_VERSION}; upgrade nnopt"
        elif (stored := json.loads(about)["version"]) != version:
            cause = f"it was written with a different version ({stored}, not {version}); name another file"
        elif set(order) != set(arguments):
            cause = f"its function takes different arguments ({', '.join(order)}); name another file"
        if cause:
            raise ValueError(f"cannot use the journal {self.path}: {cause}")
        # A write-ahead log is faster, but does not work on network file systems. A file that has one keeps it while
        # another run has that file open.
        with suppress(sqlite3.OperationalError):
            execute("PRAGMA journal_mode=TRUNCATE")
        execute("PRAGMA synchronous=FULL")
        return order

    def key(self, call: Arguments, again: bool = False) -> str:
        """A call that is made `again`, to see whether the function repeats itself, is kept apart from the first."""
        return json.dumps({name: call[name] for name in self._order}) + (" again" if again else "")

    def get(self, keys: Iterable[str]) -> list[Outputs | None]:
        query = "SELECT outcome FROM calls WHERE arguments = ?"
        with self._reporting(), self._database:
            self._database.execute("BEGIN")
            rows = [self._database.execute(query, (key,)).fetchone() for key in keys]
        # An outcome that is text is an error, and the call is due another try.
        return [found if row and isinstance(found := json.loads(row[0]), dict) else None for row in rows]

    def every(self, most: int) -> Iterator[tuple[str, Outputs]]:
        """Keys and outputs, without the calls that were made `again`."""
        query = "SELECT arguments, outcome FROM calls WHERE arguments NOT LIKE '% again' LIMIT ?"
        with self._reporting():
            rows = self._database.execute(query, (most,)).fetchall()
        return ((key, found) for key, text in rows if isinstance(found := json.loads(text), dict))

    def repeated(self) -> list[tuple[Outputs, Outputs]]:
        """Both answers to each call that was made `again`."""
        with self._reporting():
            rows = self._database.execute("SELECT arguments FROM calls WHERE arguments LIKE '% again'").fetchall()
        pairs = (self.get([key.removesuffix(" again"), key]) for (key,) in rows)
        return [(first, second) for first, second in pairs if first and second]

    def put(self, calls: Iterable[tuple[str, Outputs]]) -> None:
        if rows := [(key, json.dumps(outputs)) for key, outputs in calls]:
            with self._reporting(), self._database:
                self._database.executemany("INSERT OR REPLACE INTO calls VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()
