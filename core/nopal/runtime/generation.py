"""The loop of one reply: evaluate, sample, detokenize, and decide when it ends."""

from collections.abc import Callable
from time import perf_counter

from nopal.errors import CancelledError, ContextError
from nopal.runtime.cache import Cache, Cancel
from nopal.runtime.plans import Plan
from nopal.runtime.prompts import Prompter
from nopal.runtime.reply import FinishReason, Piece, Reply, Stats
from nopal.sampling.options import Logits, Settings
from nopal.sampling.sampler import Logprob, Sampler, logprob
from nopal.sampling.stops import StopMatcher
from nopal.text import ToolCall


class Generation:
    """Tokens that may be a tool call are held back; all others become text at once."""

    def __init__(
        self,
        prompter: Prompter,
        cache: Cache,
        prompt: list[int],
        plan: Plan,
        settings: Settings,
        *,
        chat: bool,
        dropped: int,
        started: float,
        on_end: Callable[[str, list[int]], None],
    ) -> None:
        needed = len(prompt) + len(plan.opening)
        if needed >= prompter.context:
            raise ContextError(max(needed, prompter.context + 1), prompter.context)
        self.cancel = Cancel(settings.cancel)
        self._prompter = prompter
        self._cache = cache
        self._prompt = prompt
        self._settings = settings
        self._on_end = on_end
        self._decoder = prompter.tokenizer.decoder(strip_prefix=chat)
        self._stops = StopMatcher(settings.stop)
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._texts: list[str] = []
        self._calls: list[ToolCall] = []
        self._decoded = 0  # how many of the tokens have become text
        self._sent_tokens = self._sent_texts = 0  # how many have gone out in pieces
        self._finish: FinishReason | None = None
        self._dropped = dropped
        self._prompt_tokens = needed
        self._cached = self._steps = 0
        self._prefill_seconds = self._decode_seconds = 0.0
        self._first_seconds = perf_counter() - started
        self._begun = False
        self._follow(plan)

    def advance(self) -> Piece | None:
        """The next piece, or None after the last."""
        try:
            while self._finish is None and len(self._texts) == self._sent_texts:
                start, first = perf_counter(), not self._begun
                self._step()
                if first:
                    self._first_seconds += perf_counter() - start
                else:
                    self._decode_seconds += perf_counter() - start
                    self._steps += 1
        except BaseException as error:
            self.finish("cancelled")
            if not (isinstance(error, CancelledError) and self.cancel.is_set()):
                raise
        texts, tokens = self._texts[self._sent_texts :], self._tokens[self._sent_tokens :]
        if not texts and not tokens:
            return None
        piece = Piece("".join(texts), tuple(tokens), tuple(self._logprobs[self._sent_tokens :]))
        self._sent_texts, self._sent_tokens = len(self._texts), len(self._tokens)
        return piece

    def finish(self, reason: FinishReason) -> None:
        if self._finish is not None:
            return
        self._finish, plan = reason, self._plan
        if plan.syntax and self._is_call is not False and reason == "stop":
            held = [*plan.opening, *self._tokens[self._decoded :]]
            self._calls = plan.syntax.parse(held, plan.names)[: plan.max_calls]
        if self._calls:
            self._finish = "tool_calls"
        self._release(0 if self._calls else len(self._tokens))
        self._write(self._stops.push(self._decoder.flush()) + self._stops.flush())
        if self._stops.stopped and not self._calls:
            self._finish = "stop"
        self._on_end("".join(self._texts), self._tokens[: self._decoded])

    def reply(self) -> Reply:
        return Reply(
            text="".join(self._texts),
            tokens=list(self._tokens),
            finish_reason=self._finish,
            tool_calls=list(self._calls),
            logprobs=None if self._settings.logprobs is None else list(self._logprobs),
            stats=Stats(
                prompt_tokens=self._prompt_tokens,
                cached_tokens=self._cached,
                generated_tokens=len(self._tokens),
                dropped_messages=self._dropped,
                prefill_seconds=self._prefill_seconds,
                first_token_seconds=self._first_seconds,
                decode_seconds=self._decode_seconds,
                decode_steps=self._steps,
            ),
        )

    def _follow(self, plan: Plan) -> None:
        """Go on from the last token that became text."""
        del self._tokens[self._decoded :], self._logprobs[self._decoded :]
        ids = [*self._prompt, *self._tokens, *plan.opening]
        room = self._prompter.context - len(self._prompt) - len(plan.opening)
        self._plan = plan
        self._resume: list[int] | None = ids
        self._limit = min(self._settings.max_tokens, room)
        self._sampler = Sampler(self._settings, ids, plan.constraint)
        self._is_call: bool | None = False
        if plan.syntax:
            self._is_call = True if plan.constraint else None

    def _logits(self) -> Logits:
        cancel, first, ids = self.cancel, not self._begun, self._resume
        if ids is None:
            last = self._tokens[-1:]
            return self._cache.run(cancel, lambda s: s.eval(last, cancel=cancel), first=False)
        start = perf_counter()
        logits, reused = self._cache.run(
            cancel, lambda s: s.resume(ids, cancel=cancel), first=first
        )
        if first:
            self._cached, self._prefill_seconds = reused, perf_counter() - start
        self._begun, self._resume = True, None
        return logits

    def _step(self) -> None:
        logits = self._logits()
        if self._limit == 0:
            return self.finish("length")
        token = self._sampler.sample(logits)
        if token in self._prompter.template.end_tokens:
            if self._is_call is not None or self._plan.if_text is None:
                return self.finish("stop")
            return self._follow(self._plan.if_text)
        self._tokens.append(token)
        if self._settings.logprobs is not None:
            self._logprobs.append(logprob(logits, token, self._settings.logprobs))
        if self._plan.syntax and not self._is_call:
            self._watch_for_call()
        if self._is_call is False:
            self._release(len(self._tokens))
        constraint = self._plan.constraint
        if self._stops.stopped or (constraint and constraint.complete):
            self.finish("stop")
        elif len(self._tokens) >= self._limit:
            self.finish("length")
        return None

    def _watch_for_call(self) -> None:
        plan = self._plan
        assert plan.syntax is not None
        verdict = plan.syntax.is_call(self._tokens[self._decoded :])
        # After some text, only the marker token starts a call, and nothing is held in doubt.
        self._is_call = verdict if self._is_call is None else bool(verdict)
        if self._is_call is not None and (then := plan.if_call if self._is_call else plan.if_text):
            self._follow(then)

    def _release(self, count: int) -> None:
        while self._decoded < count:
            self._write(self._stops.push(self._decoder.push(self._tokens[self._decoded])))
            self._decoded += 1

    def _write(self, text: str) -> None:
        if self._plan.constraint and not self._texts:
            text = text.removeprefix(" ")
        if text:
            self._texts.append(text)
