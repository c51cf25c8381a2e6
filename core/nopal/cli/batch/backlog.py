"""Which requests of a batch still need a result. They wait on disk, so that memory stays flat."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nopal.cli.batch.results import Result
from nopal.cli.batch.rows import Row
from nopal.errors import InputError, NopalError

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE requests (key TEXT UNIQUE, id TEXT, row TEXT);
CREATE TABLE results (key TEXT PRIMARY KEY);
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

    def add_results(self, results: Iterable[Result], path: str, weights: str) -> None:
        """Note which requests have been answered. One that failed is to be run again."""
        with _on_disk():
            for result in results:
                if result.get("error") is not None:
                    continue
                if result.get("weights", weights) != weights:  # which 0.1.0 did not write
                    raise InputError(
                        f"{path} has results from another model: its weights or its adapter "
                        "differ. Name another file"
                    )
                if (id := self._id_of(result)) is None:
                    continue
                if id != result["id"]:
                    raise InputError(
                        f"{path} has a result for the custom_id {result['custom_id']!r:.200} from "
                        "another request or model; delete that line, or name another file"
                    )
                key = _key(result["custom_id"], id)
                self._db.execute("INSERT OR IGNORE INTO results VALUES (?)", [key])

    def supersedes(self, result: Result) -> bool:
        """Whether this is a failure that the job will write again, or mend."""
        ours = result["custom_id"] is None or self._id_of(result) is not None
        return ours and result.get("error") is not None

    def counts(self) -> tuple[int, int]:
        """The requests, and those that have been answered."""
        total, done = self._db.execute(
            "SELECT (SELECT count(*) FROM requests), count(*) FROM results"
        ).fetchone()
        return total, done

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """The id and the row of each request that has no result, in order."""
        for id, row in self._db.execute(
            "SELECT id, row FROM requests WHERE key NOT IN (SELECT key FROM results) ORDER BY rowid"
        ):
            yield id, Row(*json.loads(row))

    def close(self) -> None:
        self._db.close()

    def _id_of(self, result: Result) -> str | None:
        """The id of the request that has this result's custom_id."""
        key = _key(result["custom_id"], result["id"])
        found = self._db.execute("SELECT id FROM requests WHERE key = ?", [key]).fetchone()
        return str(found[0]) if found else None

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
