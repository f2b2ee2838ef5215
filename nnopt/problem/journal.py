"""Finished simulator calls, kept durably in SQLite."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

# What a call gave: its outputs by name, or the text of its error.
Outcome = dict[str, Any] | str


class Journal:
    def __init__(self, path: str | os.PathLike[str], problem: dict[str, Any]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, check_same_thread=False, timeout=60)
        except sqlite3.Error as error:
            raise ValueError(f"cannot open the journal {path}: {error}") from None
        try:
            self._check(problem)
        except (sqlite3.DatabaseError, ValueError) as error:
            self.close()
            raise ValueError(f"cannot use {path} as this problem's journal: {error}") from None

    def _check(self, problem: dict[str, Any]) -> None:
        execute = self._database.execute
        with self._database:
            execute("BEGIN IMMEDIATE")
            if not execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                execute("CREATE TABLE about (format INTEGER, problem TEXT)")
                execute("CREATE TABLE calls (arguments TEXT PRIMARY KEY, outcome TEXT) WITHOUT ROWID")
                execute("INSERT INTO about VALUES (?, ?)", (FORMAT_VERSION, json.dumps(problem)))
        version, stored = execute("SELECT format, problem FROM about").fetchone()
        if version > FORMAT_VERSION:
            raise ValueError(f"its format version {version} is newer than {FORMAT_VERSION}; upgrade nnopt")
        if changed := [key for key, value in json.loads(stored).items() if problem[key] != value]:
            raise ValueError(f"it was written for another problem, with different {' and '.join(changed)}")
        execute("PRAGMA journal_mode=WAL")
        execute("PRAGMA synchronous=FULL")

    def get(self, key: str) -> Outcome | None:
        with self._lock:
            row = self._database.execute("SELECT outcome FROM calls WHERE arguments = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, calls: Iterable[tuple[str, Outcome]]) -> None:
        rows = [(key, json.dumps(outcome)) for key, outcome in calls]
        with self._lock, self._database:
            self._database.executemany("INSERT OR REPLACE INTO calls VALUES (?, ?)", rows)

    def forget(self, keys: Iterable[str]) -> None:
        with self._lock, self._database:
            self._database.executemany("DELETE FROM calls WHERE arguments = ?", [(key,) for key in keys])

    def close(self) -> None:
        with self._lock:
            self._database.close()
