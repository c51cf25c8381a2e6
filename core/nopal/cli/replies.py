"""Print a reply, and its figures."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nopal.cli import terminal
from nopal.host import peak_ram
from nopal.sizes import size_text

if TYPE_CHECKING:
    from nopal import Reply, Stats, Stream, Tokenizer


def stream_text(stream: Stream) -> None:
    """Write each piece as it comes, thoughts on stderr. However it ends, its last line is ended."""
    last, thinking = "\n", False
    try:
        with stream:
            for piece in stream:
                if piece.reasoning:
                    thinking = True
                    terminal.remark(piece.reasoning, end="")
                if piece.text:
                    if thinking:
                        terminal.note("\n")
                    last, thinking = piece.text, False
                    terminal.write(piece.text)
    finally:
        if thinking:
            terminal.note()
        if not last.endswith("\n"):
            terminal.write("\n")


def as_json(reply: Reply, tokenizer: Tokenizer) -> dict[str, Any]:
    def scored(id: int, logprob: float) -> dict[str, Any]:
        return {"id": id, "token": tokenizer.token(id), "logprob": logprob}

    logprobs = [
        scored(entry.token, entry.logprob) | {"top": [scored(*pair) for pair in entry.top]}
        for entry in reply.logprobs or ()
    ]
    return {
        "message": reply.message,
        "finish_reason": reply.finish_reason,
        "tokens": reply.tokens,
        "logprobs": None if reply.logprobs is None else logprobs,
        "stats": asdict(reply.stats) | {"peak_ram_bytes": peak_ram()},
    }


def stats_line(stats: Stats, context: int) -> str:
    drafted, accepted = stats.drafted_tokens, stats.accepted_tokens
    guessed = f" ({drafted} drafted, {accepted} accepted)" if drafted else ""
    return " | ".join(
        [
            f"first token {stats.first_token_seconds:.2f} s",
            f"prefill {stats.prompt_tokens - stats.cached_tokens} tokens"
            + (f" (+{stats.cached_tokens} cached)" if stats.cached_tokens else "")
            + _rate(stats.prefill_rate),
            f"decode {stats.generated_tokens} tokens{guessed}{_rate(stats.decode_rate)}",
            f"context {used(stats)}/{context}",
            f"peak RAM {size_text(peak_ram())}",
        ]
    )


def used(stats: Stats) -> int:
    return stats.prompt_tokens + stats.generated_tokens


def dropped_line(stats: Stats) -> str:
    return f"the {stats.dropped_messages} oldest messages were left out to fit the context"


def _rate(rate: float) -> str:
    return f", {rate:.1f}/s" if rate else ""
