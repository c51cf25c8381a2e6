"""nopal batch"""

from __future__ import annotations

import json
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nopal.cli import terminal
from nopal.cli.batch.backlog import Backlog
from nopal.cli.batch.results import Results
from nopal.cli.batch.rows import Row, read_rows
from nopal.cli.options import find_model, lora_option, model_options, with_paths
from nopal.cli.progress import counting

if TYPE_CHECKING:
    from nopal.server.catalog import Catalog

PREFIX_CACHE = 256 << 20  # small, so that memory levels off early in a long job


@click.command()
@click.argument("model")
@click.option("-i", "--input", "source", metavar="FILE", required=True, help="The requests.")
@click.option("-o", "--output", metavar="FILE", required=True, help="The results.")
@click.option(
    "--parallel",
    type=click.IntRange(1, 256),
    default=16,
    show_default=True,
    metavar="N",
    help="Requests that run at once.",
)
@model_options
@lora_option
def batch(model: str, source: str, output: str, parallel: int, **options: Any) -> None:
    """Answer a file of requests in OpenAI's Batch format.

    Each line, or each item of a JSON array, has a custom_id, a method, a url and a body. Results
    are written as they finish, and a bad request gets an error row. The same command finishes a job
    that was stopped, and runs its failed requests again. Either FILE may be -, for stdin or stdout.
    """
    from nopal.cli.batch.weights import fingerprint
    from nopal.server.catalog import Catalog
    from nopal.server.slots import Slot

    options.setdefault("prefix_cache", PREFIX_CACHE)
    name, failed = Path(model).name if model.endswith(".gguf") else model, 0
    with closing(Backlog(name)) as backlog:
        backlog.add_requests(read_rows(source))
        with closing(Results(output, source)) as results:
            slot = Slot(name, find_model(model), with_paths(options))
            weights = fingerprint(slot.path, slot.options.get("lora"))
            backlog.add_results(results.earlier(), output, weights)
            total, done = backlog.counts()
            if done:
                terminal.note(f"{output} already has {done} of the {total} results")
            catalog = Catalog([slot])
            with closing(catalog.pool):
                if done < total:
                    catalog.pool.preload(slot)
                results.drop(backlog.supersedes)
                with (
                    counting("Answering", done, total) as advance,
                    closing(_answers(catalog, backlog, parallel)) as answers,
                ):
                    for result in answers:
                        results.write(result | {"weights": weights})
                        failed += result["error"] is not None
                        advance()
    terminal.note(f"{total - failed} answered, {failed} failed")
    if total and failed == total:
        raise click.ClickException(f"every request failed; the last: {result['error']['message']}")


def _answers(
    catalog: Catalog, rows: Iterable[tuple[str, Row]], parallel: int
) -> Generator[dict[str, Any], None, None]:
    """The results, as they finish. The model's scheduler batches the calls that are in flight."""
    waiting, cancel = iter(rows), threading.Event()
    running: set[Future[dict[str, Any]]] = set()
    with ThreadPoolExecutor(parallel, "nopal-batch") as pool:
        try:
            while True:
                for id, row in islice(waiting, parallel - len(running)):
                    running.add(pool.submit(_result, catalog, id, row, cancel))
                if not running:
                    return
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in finished)
        finally:
            cancel.set()


def _result(catalog: Catalog, id: str, row: Row, cancel: threading.Event) -> dict[str, Any]:
    from nopal.server.failures import Failure
    from nopal.server.routes import answer, error_body

    response = error = None
    if row.fault:
        error = {"code": "invalid_request", "message": row.fault}
    else:
        url, fields = json.loads(row.call)
        if isinstance(fields, dict):  # the command names the model, whatever the row does
            (fields["model"],) = catalog.served()
        try:
            status, body = 200, answer(catalog, url, fields, cancel)
        except Failure as failure:
            status, body = failure.status, error_body("", failure)
            error = {"code": failure.code or str(body["error"]["type"]), "message": str(failure)}
        response = {"status_code": status, "request_id": id.removeprefix("batch_"), "body": body}
    return {"id": id, "custom_id": row.custom_id, "response": response, "error": error}
