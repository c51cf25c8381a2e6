"""Ollama's chat, generate and embed. As there, a field or option that is unknown is overlooked."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

import nopal
from nopal.graph.values import Floats
from nopal.sampling.options import NUMBERS
from nopal.server.choices import generating
from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported
from nopal.server.fields import Fields, Items, present
from nopal.server.job import Job, Work
from nopal.server.requests import Body, Chat, Completion, Embedding, Generating, image_part
from nopal.server.shape import Framing, Shape, logprob_entries
from nopal.server.vectors import embedding

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"\d{1,18}(?:\.\d{1,18})?", "|".join(filter(None, _UNITS))
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_NUMBER}(?:{_UNIT})){{1,7}})")
_SIGNATURES = {"iVBOR": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp", "Qk": "bmp"}


def _duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not _DURATION.fullmatch(value):
        raise ValueError('must be a number of seconds, or a duration such as "5m" or "1h30m"')
    parts = re.findall(rf"({_NUMBER})([a-zµ]*)", value)
    return sum(float(n) * _UNITS[unit] for n, unit in parts) * (-1 if value[0] == "-" else 1)


def _image(data: str) -> str:
    """A data URL for bare base64, whose first bytes tell the format."""
    kinds = (f"image/{kind}" for start, kind in _SIGNATURES.items() if data.startswith(start))
    kind = next(kinds, "application/octet-stream")
    return data if data.startswith("data:") else f"data:{kind};base64,{data}"


Images = Items[Annotated[str, AfterValidator(_image)]]


class _Request(Fields):
    model: str = ""
    keep_alive: Annotated[float, BeforeValidator(_duration)] = -1
    options: Json = Field(default={})
    stream: bool = True

    def common(self, fields: Json, *names: str) -> Json:
        """The fields that mean the same to us."""
        return {name: fields.get(name) for name in ("model", "cache_salt", "cache_prompt", *names)}

    def sampling(self, fields: Json) -> Json:
        """`num_ctx` is left out: the context is the server's, and no prompt is cut in silence."""
        options = present(self.options)
        limit = options.get("num_predict", options.get("max_tokens", -1))
        return {
            **self.common(fields, "format"),
            **{name: options.get(name) for name in (*NUMBERS, "stop")},
            "max_tokens": -1 if limit == -2 else limit,
            "stream": self.stream,
        }

    def keeping(self, work: Work) -> Work:
        async def kept(job: Job) -> Json | None:
            job.keep_alive = self.keep_alive if self.keep_alive >= 0 else math.inf
            return await work(job)

        return kept

    def only_load(self, empty: Json) -> Work:
        """With nothing to answer, load the model, or with a keep_alive of 0 unload it."""

        async def work(job: Job) -> Json:
            if job.keep_alive:
                await job.open(Body.of({"model": self.model}), None)
            else:
                await job.hold(self.model)
            reason = "load" if job.keep_alive else "unload"
            return {**_head(self.model or job.name), **empty, "done": True, "done_reason": reason}

        return self.keeping(work)


class _Function(Fields):
    name: str
    arguments: Json | str = Field(default={})


class _Call(Fields):
    id: str = ""
    function: _Function


class _Message(Fields):
    role: str
    content: str = ""
    thinking: str = ""
    images: Images = Field(default=[])
    tool_calls: Items[_Call] = Field(default=[])
    tool_name: str = ""
    tool_call_id: str = ""
    audio: None = None


class _Chat(_Request):
    messages: Items[_Message] = Field(default=[])
    truncate: bool = False

    def conversation(self) -> list[Json]:
        """Ids are optional, so a result that names its tool answers that tool's first open call."""
        messages: list[Json] = []
        unanswered: dict[str, list[str]] = {}
        for index, given in enumerate(self.messages):
            message = {"role": given.role.lower(), "content": _content(given.content, given.images)}
            calls: list[Json] = [
                {"id": call.id or f"call_{index}_{n}", "function": call.function.model_dump()}
                for n, call in enumerate(given.tool_calls)
            ]
            if calls:
                unanswered = {}
                for call in reversed(calls):
                    unanswered.setdefault(call["function"]["name"], []).append(call["id"])
            if message["role"] == "tool":
                ids = unanswered.get(given.tool_name)
                message["tool_call_id"] = given.tool_call_id or (ids.pop() if ids else None)
                message["name"] = given.tool_name
            messages.append(message | {"reasoning_content": given.thinking, "tool_calls": calls})
        return messages


class _Generate(_Request):
    prompt: str = ""
    system: str = ""
    images: Images = Field(default=[])
    raw: bool = False
    suffix: Literal[""] = ""
    logprobs: bool = False
    top_logprobs: int = 0


class _Embed(_Request):
    truncate: bool = True
    image: None = None
    images: None = None


def error(failure: Failure) -> Json:
    return {"error": str(failure)}


def chat(fields: Json) -> Work:
    request = _Chat.of(fields)
    if not request.messages:
        return request.only_load({"message": {"role": "assistant", "content": ""}})
    messages = request.conversation()
    last = request.messages[-1]
    ours = {
        **request.sampling(fields),
        **request.common(fields, "tools", "think", "logprobs", "top_logprobs"),
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == "assistant" and not last.tool_calls,
        "drop_old_turns": request.truncate,
    }
    return request.keeping(generating(Chat.of(ours), partial(_ReplyShape, chat=True)))


def generate(fields: Json) -> Work:
    for name, advice in (
        ("suffix", "; spell the model's markers for a gap in a raw prompt"),
        ("template", "; start the server with --chat-template, or send a raw prompt"),
        ("context", "; send the conversation to /api/chat"),
    ):
        if fields.get(name):
            raise unsupported(name, advice)
    request = _Generate.of(fields)
    if not request.prompt and not request.images:
        return request.only_load({"response": ""})
    body: Generating
    if request.raw:
        for name in ("system", "images"):
            if fields.get(name):
                raise unsupported(name, " with raw")
        logprobs = request.top_logprobs if request.logprobs else None
        ours = {"prompt": request.prompt, "logprobs": logprobs}
        body = Completion.of(request.sampling(fields) | ours)
    else:
        messages = [{"role": "system", "content": request.system}] * bool(request.system)
        messages += [{"role": "user", "content": _content(request.prompt, request.images)}]
        same = request.common(fields, "think", "logprobs", "top_logprobs")
        body = Chat.of(request.sampling(fields) | same | {"messages": messages})
    return request.keeping(generating(body, partial(_ReplyShape, chat=False)))


def embed(fields: Json) -> Work:
    request = _Embed.of(fields)
    if fields.get("input") in (None, "", []):
        return request.only_load({"embeddings": []})
    ours = request.common(fields, "input", "dimensions", "prompt_name") | {
        "truncate": request.truncate
    }

    def shaped(job: Job, vectors: Floats) -> Json:
        return {
            "model": request.model or job.name,
            "embeddings": (vector.tolist() for vector in vectors),
            "prompt_eval_count": job.record.prompt_tokens,
            **_durations(total=job.record.seconds, load=job.record.load_seconds),
        }

    return request.keeping(embedding(Embedding.of(ours), shaped))


def embed_one(fields: Json) -> Work:
    """The older route, whose vector is not normalized."""
    request, text = _Embed.of(fields), _Generate.of(fields).prompt
    if not text:
        return request.only_load({"embedding": []})
    ours = request.common(fields, "truncate") | {"input": text, "normalize": False}
    work = embedding(Embedding.of(ours), lambda _, vectors: {"embedding": vectors[0].tolist()})
    return request.keeping(work)


class Lines(Framing):
    media_type = b"application/x-ndjson"
    beat = " "  # JSON may start with spaces, but clients cannot read a blank line

    def around(self, event: Json) -> tuple[str, str]:
        return "", "\n"

    def failure(self, failure: Failure) -> Json:
        return error(failure)


class _ReplyShape(Lines, Shape):
    """Calls come whole, on a line before the last."""

    def __init__(self, job: Job, body: Generating, *, chat: bool) -> None:
        self._job = job
        self._name = body.model or job.name
        self._chat = chat

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        if not (piece.text or piece.reasoning or piece.logprobs):
            return []
        return [self._line(piece.text, piece.reasoning, (), piece.logprobs)]

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        calls = [self._line(calls=reply.tool_calls)] if reply.tool_calls else []
        return [*calls, self._line() | self._done(reply)]

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        (reply,) = replies
        line = self._line(reply.text, reply.reasoning, reply.tool_calls, reply.logprobs or ())
        return line | self._done(reply)

    def _line(
        self,
        text: str = "",
        thought: str = "",
        calls: Sequence[nopal.ToolCall] = (),
        logprobs: Sequence[nopal.Logprob] = (),
    ) -> Json:
        said: Json = {"thinking": thought} if thought else {}
        if calls:
            said["tool_calls"] = [
                {"id": c.id, "function": {"index": n, "name": c.name, "arguments": c.arguments}}
                for n, c in enumerate(calls)
            ]
        if self._chat:
            said = {"message": {"role": "assistant", "content": text, **said}}
        else:
            said["response"] = text
        if logprobs:
            said["logprobs"] = logprob_entries(self._job.model.tokenizer, logprobs)
        return {**_head(self._name), **said, "done": False}

    def _done(self, reply: nopal.Reply) -> Json:
        stats, record = reply.stats, self._job.record
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_cached_count": stats.cached_tokens,
            "eval_count": stats.generated_tokens,
            **_durations(total=record.seconds, load=record.load_seconds),
            **_durations(prompt_eval=stats.prefill_seconds, eval=stats.decode_seconds),
        }


def _content(text: str, images: list[str]) -> Any:
    return [*map(image_part, images), {"type": "text", "text": text}] if images else text


def _head(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


def _durations(**seconds: float) -> Json:
    """In nanoseconds, and never 0, since clients divide by them."""
    return {f"{name}_duration": max(round(took * 1e9), 1) for name, took in seconds.items()}
