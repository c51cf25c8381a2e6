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
from nopal.cli.options import lora_option, model_options, open_model
from nopal.cli.progress import counting

if TYPE_CHECKING:
    from nopal.server.calls import Catalog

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

    Each line has a custom_id, a method, a url and a body. Results are written as they finish, and
    a bad request gets an error row. If the job is stopped, the same command finishes it. Either
    FILE may be -, for stdin or stdout.
    """
    from nopal.server.calls import Catalog

    options.setdefault("prefix_cache", PREFIX_CACHE)
    name = Path(model).name if model.endswith(".gguf") else model
    with closing(Backlog(name)) as backlog:
        backlog.add_requests(read_rows(source))
        with closing(Results(output, source)) as results:
            backlog.add_results(results.earlier(), output)
            total, done, failed = backlog.counts()
            if done:
                terminal.note(f"{output} already has {done} of the {total} results")
            if done < total:
                with (
                    open_model(model, **options) as loaded,
                    counting("Answering", done, total) as advance,
                    closing(_answers(Catalog(name, loaded), backlog, parallel)) as answers,
                ):
                    for result in answers:
                        results.write(result)
                        failed += result["error"] is not None
                        advance()
    terminal.note(f"{total - failed} answered, {failed} failed")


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
    from nopal.server.calls import answer
    from nopal.server.failures import Failure

    response = error = None
    if row.fault:
        error = {"code": "invalid_request", "message": row.fault}
    else:
        url, fields = json.loads(row.call)
        try:
            status, body = 200, answer(catalog, url, fields, cancel)
        except Failure as failure:
            status, body = failure.status, failure.body
            error = {"code": failure.code or str(body["error"]["type"]), "message": str(failure)}
        response = {"status_code": status, "request_id": id.removeprefix("batch_"), "body": body}
    return {"id": id, "custom_id": row.custom_id, "response": response, "error": error}
