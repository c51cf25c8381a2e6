"""Which requests of a batch still need a result. They wait on disk, so that memory stays flat."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nopal.cli.batch.rows import Row
from nopal.errors import InputError, NopalError

_ID = re.compile("batch_req_[0-9a-f]{32}")
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE requests (key TEXT UNIQUE, id TEXT, row TEXT);
CREATE TABLE results (key TEXT PRIMARY KEY, failed INTEGER);
"""


class Backlog:
    """A row's id is a hash of the model's name and the request, so a stale result is noticed."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._db = sqlite3.connect("")  # a temporary file, which even a kill does not leave behind
        self._db.executescript(_TABLES)

    def add_requests(self, rows: Iterable[Row]) -> None:
        with _on_disk():
            for number, row in enumerate(rows, 1):
                if not self._add(row):
                    fault = f"request {number} repeats the custom_id {row.custom_id!r}"
                    self._add(Row(None, fault=fault))

    def add_results(self, results: Iterable[dict[str, Any]], path: str) -> None:
        with _on_disk():
            for result in results:
                id = str(result.get("id"))
                key = _key(result["custom_id"], id)
                asked = self._db.execute("SELECT id FROM requests WHERE key = ?", [key]).fetchone()
                if asked is None:
                    continue
                if id != asked[0] and _ID.fullmatch(id):
                    raise InputError(
                        f"{path} has a result for the custom_id {result['custom_id']!r:.200} from "
                        "another request or model; delete that line, or name another file"
                    )
                failed = result.get("error") is not None
                self._db.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", [key, failed])

    def counts(self) -> tuple[int, int, int]:
        """The requests, those that have a result, and those whose result is an error."""
        total, done, failed = self._db.execute(
            "SELECT (SELECT count(*) FROM requests), count(*), total(failed) FROM results"
        ).fetchone()
        return total, done, int(failed)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """The id and the row of each request that has no result, in order."""
        for id, row in self._db.execute(
            "SELECT id, row FROM requests WHERE key NOT IN (SELECT key FROM results) ORDER BY rowid"
        ):
            yield id, Row(*json.loads(row))

    def close(self) -> None:
        self._db.close()

    def _add(self, row: Row) -> bool:
        # A fault names its line's number, which may change while the custom_id stays.
        facts = [self._model, row if row.custom_id is None else row[:2]]
        id = "batch_req_" + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
        values = [_key(row.custom_id, id), id, json.dumps(row)]
        return bool(
            self._db.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", values).rowcount
        )


def _key(custom_id: object, id: str) -> str:
    return json.dumps([id] if custom_id is None else custom_id)


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise NopalError(
            f"cannot keep the requests in a temporary file ({error}); set TMPDIR to a folder with "
            "room for a copy of the input"
        ) from error
