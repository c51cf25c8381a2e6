"""A prompt as `echo` gives it back, with the log-probability of each token after the first."""

from dataclasses import dataclass
from typing import Any

import nopal

Options = dict[str, Any]  # for `Model.score`


@dataclass(frozen=True)
class Echo:
    text: str
    ids: list[int]
    offsets: list[int]
    logprobs: list[nopal.Logprob] | None


def echoed(
    model: nopal.Model, prompt: str | list[int], ids: list[int], top: int | None, options: Options
) -> Echo:
    text = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids)
    if top is None:
        return Echo(text, ids, [], None)
    logprobs = _scored(model, ids[:1], ids[1:], top, options) if len(ids) > 1 else []
    return Echo(text, ids, _offsets(model.tokenizer, text, ids), logprobs)


def end_logprob(model: nopal.Model, ids: list[int], top: int, options: Options) -> nopal.Logprob:
    """The entry for an end token that came straight after the prompt.

    Evaluation harnesses ask for one token and drop the last entry. Without this one they would
    drop the prompt's last token, and get a wrong score. A reply does not say which token ended it,
    so this is the likeliest token if that is a control token, and otherwise the file's EOS.
    """
    (end,) = _scored(model, ids, [model.tokenizer.eos_id or 0], max(top, 1), options)
    best = end.top[0]
    token, logprob = best if model.tokenizer.is_control(best[0]) else (end.token, end.logprob)
    return nopal.Logprob(token, logprob, end.top[:top])


def _scored(
    model: nopal.Model, prompt: list[int], ids: list[int], top: int, options: Options
) -> list[nopal.Logprob]:
    (score,) = model.score(prompt, [ids], top=top, **options)
    tops = score.top if top else [()] * len(ids)
    return [nopal.Logprob(*each) for each in zip(ids, score.logprobs, tops, strict=True)]


def _offsets(tokenizer: nopal.Tokenizer, text: str, ids: list[int]) -> list[int]:
    """Where each token starts. The text lacks what the tokenizer added: BOS, and some spaces."""
    decoder, offsets, place = tokenizer.decoder(strip_prefix=False), [], 0
    for id in ids:
        offsets.append(place)
        shown = tokenizer.token(id) if tokenizer.is_control(id) else decoder.push(id)
        forms = (shown, shown.removeprefix(" "), "")
        place += len(next(form for form in forms if text.startswith(form, place)))
    return offsets
