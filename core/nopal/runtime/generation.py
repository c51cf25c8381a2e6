"""One reply: it takes rows of logits, samples, detokenizes, and decides when it ends."""

from collections.abc import Callable
from dataclasses import asdict

from nopal.errors import ContextError
from nopal.runtime.plans import Plan
from nopal.runtime.prompts import Prompter
from nopal.runtime.reply import FinishReason, Piece, Reply, Stats, Work
from nopal.sampling.options import Logits, ReplySettings
from nopal.sampling.sampler import Logprob, Sampler, logprob
from nopal.sampling.stops import StopMatcher
from nopal.text import ToolCall


class Generation:
    """Passive: it knows no cache, lock or thread. Until it is `done`, its request evaluates `ids`
    and gives it the logits that follow them. `ids` only grows, or else is replaced by a new list.

    Tokens that may be a tool call are held back; all others become text at once.
    """

    def __init__(
        self,
        prompter: Prompter,
        prompt: list[int],
        plan: Plan,
        settings: ReplySettings,
        *,
        chat: bool = False,
        dropped: int = 0,
        on_end: Callable[[str, list[int]], None] = lambda text, tokens: None,
    ) -> None:
        needed = len(prompt) + len(plan.opening)
        if needed >= prompter.context:
            raise ContextError(max(needed, prompter.context + 1), prompter.context)
        self.settings = settings
        self.work = Work()  # for its request to fill in
        self._prompter = prompter
        self._prompt = prompt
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
        self._follow(plan)

    @property
    def done(self) -> bool:
        return self._finish is not None

    @property
    def has_piece(self) -> bool:
        """Whether there is something new to show a reader."""
        return len(self._texts) > self._sent_texts

    @property
    def room(self) -> int:
        """The most rows of logits that it may yet take."""
        return self._limit - len(self._tokens)

    def piece(self) -> Piece | None:
        """What is new since the last piece, if anything."""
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
            logprobs=None if self.settings.logprobs is None else list(self._logprobs),
            stats=Stats(
                prompt_tokens=self._prompt_tokens,
                generated_tokens=len(self._tokens),
                dropped_messages=self._dropped,
                **asdict(self.work),
            ),
        )

    def _follow(self, plan: Plan) -> None:
        """Go on from the last token that became text."""
        del self._tokens[self._decoded :], self._logprobs[self._decoded :]
        ids = [*self._prompt, *self._tokens, *plan.opening]
        room = self._prompter.context - len(self._prompt) - len(plan.opening)
        self._plan = plan
        self.ids = ids
        self._limit = min(self.settings.max_tokens, room)
        self._sampler = Sampler(self.settings, ids, plan.constraint)
        self._is_call: bool | None = False
        if plan.syntax:
            self._is_call = True if plan.constraint else None

    def take(self, logits: Logits) -> None:
        """Choose the token that follows `ids`. `logits` is neither changed nor kept."""
        if self._limit == 0:
            return self.finish("length")
        token = self._sampler.sample(logits)
        if token in self._prompter.template.end_tokens:
            if self._is_call is not None or self._plan.if_text is None:
                return self.finish("stop")
            return self._follow(self._plan.if_text)
        self._tokens.append(token)
        self.ids.append(token)
        if self.settings.logprobs is not None:
            self._logprobs.append(logprob(logits, token, self.settings.logprobs))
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
