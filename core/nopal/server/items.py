"""A reply in the shape of /v1/responses: output items, and the events that build them."""

import time
import uuid
from collections.abc import Sequence
from itertools import count
from typing import Any

import nopal
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.responses import Responding
from nopal.server.shapes import Shape


class ResponseShape(Shape):
    """Thoughts and text each stream into an item that is open. Calls come whole, at the end."""

    last_line = ""

    def __init__(self, model: str, body: Responding) -> None:
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json | None = None
        self._texts: list[str] = []
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            **body.repeated(),
        }

    def opening(self, index: int, echo: Echo | None) -> list[Json]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        return self._write("reasoning", piece.reasoning) + self._write("message", piece.text)

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        cut = reply.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        events = [] if self._item or reply.tool_calls else self._begin("message")
        events += self._end(status)
        for call in reply.message.get("tool_calls", ()):
            events += self._call(call["id"], **call["function"])
        stats = reply.stats
        self._response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": stats.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            },
        }
        return events

    def ending(self, stats: Sequence[nopal.Stats]) -> list[Json]:
        return [self._event(self._response["status"], response=self._response)]

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        return self._response

    def failure(self, failure: Failure) -> Json:
        number = next(self._numbers)
        return {**failure.body["error"], **failure.body, "type": "error", "sequence_number": number}

    def _write(self, kind: str, text: str) -> list[Json]:
        if not text:
            return []
        is_open = self._item is not None and self._item["type"] == kind
        events = [] if is_open else self._end("completed") + self._begin(kind)
        self._texts.append(text)
        return [*events, self._text_event("delta", delta=text)]

    def _begin(self, kind: str) -> list[Json]:
        if kind == "message":
            self._item = _item("msg", kind) | {"role": "assistant", "content": []}
        else:
            self._item = _item("rs", kind) | {"summary": [], "content": []}
        self._texts = []
        return [
            self._item_event("added", self._item),
            self._part_event("content_part.added", part=self._part()),
        ]

    def _end(self, status: str) -> list[Json]:
        if self._item is None:
            return []
        part = self._part()
        done = self._item | {"status": status, "content": [part]}
        events = [
            self._text_event("done", text=part["text"]),
            self._part_event("content_part.done", part=part),
            self._item_event("done", done),
        ]
        self._output.append(done)
        self._item = None
        return events

    def _call(self, call_id: str, name: str, arguments: str) -> list[Json]:
        item = _item("fc", "function_call") | {"call_id": call_id, "name": name, "arguments": ""}
        done = item | {"status": "completed", "arguments": arguments}
        where = {"item_id": item["id"], "output_index": len(self._output)}
        events = [
            self._item_event("added", item),
            self._event("function_call_arguments.delta", **where, delta=arguments),
            self._event("function_call_arguments.done", **where, name=name, arguments=arguments),
            self._item_event("done", done),
        ]
        self._output.append(done)
        return events

    def _part(self) -> Json:
        assert self._item is not None
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        return {"type": "output_text", "text": "".join(self._texts), "annotations": []}

    def _text_event(self, stage: str, **fields: Any) -> Json:
        assert self._item is not None
        if self._item["type"] == "reasoning":
            return self._part_event(f"reasoning_text.{stage}", **fields)
        return self._part_event(f"output_text.{stage}", **fields, logprobs=[])

    def _part_event(self, kind: str, **fields: Any) -> Json:
        assert self._item is not None
        where = {"item_id": self._item["id"], "output_index": len(self._output), "content_index": 0}
        return self._event(kind, **where, **fields)

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self._output), item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item(prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
