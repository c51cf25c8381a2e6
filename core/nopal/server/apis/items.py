"""A reply in the shape of /v1/responses: output items, and the events that build them."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import nopal
from nopal.server.apis.openai import error
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.shape import Shape

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


class Origin(NamedTuple):
    """The client's tool that one of the model's functions stands for."""

    name: str
    namespace: str = ""
    custom: bool = False


class ResponseShape(Shape):
    """One item is open at a time, and thoughts, text or arguments stream into it."""

    def __init__(self, model: str, repeated: Json, origins: Mapping[str, Origin]) -> None:
        self._origins = origins
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}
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
            **repeated,
        }

    def opening(self, index: int, stats: nopal.Stats, echo: Echo | None) -> list[Json]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        return self._write("reasoning", piece.reasoning) + self._write("message", piece.text)

    def call(self, index: int, delta: nopal.CallDelta) -> list[Json]:
        origin, events = self._origins.get(delta.name, Origin(delta.name)), []
        if self._item.get("call_id") != delta.id:
            fields = {"call_id": delta.id, "name": origin.name}
            fields |= {"namespace": origin.namespace} if origin.namespace else {}
            fields["input" if origin.custom else "arguments"] = ""
            events = self._begin("custom_tool_call" if origin.custom else "function_call", fields)
        self._texts.append(delta.arguments)
        if delta.arguments and not origin.custom:  # whose text is known once its JSON is whole
            events.append(self._within("function_call_arguments.delta", delta=delta.arguments))
        return events

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        cut, stats = reply.finish_reason == "length", reply.stats
        status = "incomplete" if cut else "completed"
        events = ([] if self._item else self._begin_text("message")) + self._end(status)
        made = {None, *(call.id for call in reply.tool_calls)}  # a client runs every call it finds
        self._response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [item for item in self._output if item.get("call_id") in made],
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
        return [*events, self._event(status, response=self._response)]

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        return self._response

    def failure(self, failure: Failure) -> Json:
        body = error(failure)
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def _write(self, kind: str, text: str) -> list[Json]:
        if not text:
            return []
        events = [] if self._item.get("type") == kind else self._begin_text(kind)
        self._texts.append(text)
        return [*events, self._text_event("delta", delta=text)]

    def _begin_text(self, kind: str) -> list[Json]:
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        events = self._begin(kind, fields | {"content": []})
        return [*events, self._within("content_part.added", content_index=0, part=self._part())]

    def _begin(self, kind: str, fields: Json) -> list[Json]:
        events = self._end("completed")
        id = f"{_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._item, self._texts = {"id": id, "type": kind, "status": "in_progress", **fields}, []
        return [*events, self._item_event("added", self._item)]

    def _end(self, status: str) -> list[Json]:
        if not self._item:
            return []
        events, done = self._end_call() if "call_id" in self._item else self._end_text(status)
        events.append(self._item_event("done", self._item | done))
        self._output.append(self._item | done)
        self._item = {}
        return events

    def _end_text(self, status: str) -> tuple[list[Json], Json]:
        part = self._part()
        events = [
            self._text_event("done", text=part["text"]),
            self._within("content_part.done", content_index=0, part=part),
        ]
        return events, {"status": status, "content": [part]}

    def _end_call(self) -> tuple[list[Json], Json]:
        text = "".join(self._texts)
        try:
            status, arguments = "completed", json.loads(text)
        except ValueError:
            status, arguments = "incomplete", {}
        if self._item["type"] == "function_call":
            name = self._item["name"]
            event = self._within("function_call_arguments.done", name=name, arguments=text)
            return [event], {"status": status, "arguments": text}
        given = arguments.get("input") if isinstance(arguments, dict) else None
        text = given if isinstance(given, str) else text
        events = [
            self._within("custom_tool_call_input.delta", delta=text),
            self._within("custom_tool_call_input.done", input=text),
        ]
        return events, {"status": status, "input": text}

    def _part(self) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        return {"type": "output_text", "text": "".join(self._texts), "annotations": []}

    def _text_event(self, stage: str, **fields: Any) -> Json:
        if self._item["type"] == "reasoning":
            return self._within(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._within(f"output_text.{stage}", content_index=0, **fields, logprobs=[])

    def _within(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self._output), item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
