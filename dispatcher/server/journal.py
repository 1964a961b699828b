"""Durable state in SQLite: one row for each dataset, shared job and iteration, replaced in place."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path

from dataset_core.errors import UnavailableError

FORMAT_VERSION = 2  # 1 differs in its datasets, which workers describe again when they are next read


class Journal:
    def __init__(self, work_dir: Path) -> None:
        path = work_dir / "dispatcher.sqlite"
        try:
            work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)  # it holds code that workers will run
            self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise UnavailableError(f"cannot open {path}: {error}") from error
        try:
            self._prepare()
        except sqlite3.Error as error:
            self._db.close()
            hint = ". Another dispatcher is using it" if "locked" in str(error) else ""
            raise UnavailableError(f"cannot use {path}: {error}{hint}") from error

    def _prepare(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise sqlite3.Error(
                f"it has format version {version} and this release reads 1 to {FORMAT_VERSION}; upgrade"
            )
        self._db.executescript(
            f"""
            PRAGMA auto_vacuum = FULL;
            PRAGMA journal_mode = WAL;
            PRAGMA journal_size_limit = 4194304;
            PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
            PRAGMA user_version = {FORMAT_VERSION};
            """
        )

    def load(self) -> list[tuple[str, str, bytes]]:
        return self._db.execute("SELECT kind, key, value FROM records").fetchall()

    def commit(self, records: Mapping[tuple[str, str], bytes | None]) -> None:
        with self._db:
            for (kind, key), value in records.items():
                if value is None:
                    self._db.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
                else:
                    self._db.execute("REPLACE INTO records VALUES (?, ?, ?)", (kind, key, value))

    def close(self) -> None:
        self._db.close()
