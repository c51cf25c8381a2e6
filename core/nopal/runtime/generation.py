"""One reply: it takes rows of logits, samples, and decides when its plan applies and it ends."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from nopal.errors import ContextError
from nopal.runtime.plans import ReplyPlan
from nopal.runtime.prompts import Prompter
from nopal.runtime.reader import Reader, Section
from nopal.runtime.reply import FinishReason, Piece, Reply, Stats, Work
from nopal.sampling.grammar import Constraint
from nopal.sampling.options import Logits, ReplySettings
from nopal.sampling.sampler import Logprob, Sampler, logprob
from nopal.text import ToolCall, marks

_LEAD_TOKENS = 64  # the most that may pass before it is clear what the model is writing
_BLANK_TOKENS = 4


class Generation:
    """Passive: it knows no cache, lock or thread. Until it is `done`, its request evaluates `ids`
    and gives it the logits that follow them. `ids` only grows, or else is replaced by a new list.

    A schema or a forced call waits while the model may be starting a thought, or a call of its
    own. Those tokens are sampled freely and tried on a probe; if they turn out to start an answer
    that the schema forbids, they are taken back.
    """

    def __init__(
        self,
        prompter: Prompter,
        prompt: list[int],
        plan: ReplyPlan,
        settings: ReplySettings,
        reader: Reader,
        *,
        dropped: int = 0,
        on_end: Callable[[str, list[int]], None] = lambda text, tokens: None,
    ) -> None:
        self.settings = settings
        self.work = Work()  # for its request to fill in
        self._prompter, self._plan, self._reader = prompter, plan, reader
        self._on_end, self._dropped = on_end, dropped
        self._ends = prompter.template.end_tokens | prompter.control_tokens(settings.stop)
        self._sampler = Sampler(settings, prompt)
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._calls: list[ToolCall] = []
        self._others = len(prompt)  # the ids that the model did not choose
        self._read = self._firm = 0  # how many tokens the reader has, and how many will stay
        self._thought_tokens = 0
        self._sent = (0, 0, 0)  # how many texts, thoughts and tokens have gone out in pieces
        self._finish: FinishReason | None = None
        self._parsed: list[Any] = []  # its one value, once known
        self._waiting = reader.guarded = plan.forced or plan.text is not None
        self._probe: Reader | None = None
        self._lead = 0  # the tokens that only lead up to the answer end here
        self._rewound = False
        may_think = reader.part is not Section.TEXT and not plan.thought_done
        if self._waiting and not may_think and (plan.forced or not plan.syntax):
            self._apply_plan()
        self.ids = list(self._sampler.ids)
        self._prompt_tokens = len(self.ids)
        if len(self.ids) >= prompter.context:
            raise ContextError(max(len(self.ids), prompter.context + 1), prompter.context)

    @property
    def done(self) -> bool:
        return self._finish is not None

    @property
    def constrained(self) -> bool:
        """Whether the reply has a grammar, or may come to have one."""
        return self._plan.text is not None or self._plan.call is not None

    @property
    def has_piece(self) -> bool:
        """Whether there is something new to show a reader."""
        reader, sent = self._reader, self._sent
        return len(reader.text.texts) > sent[0] or len(reader.reasoning.texts) > sent[1]

    @property
    def room(self) -> int:
        """The most rows of logits that it may yet take, unless it takes tokens back."""
        limit = min(self.settings.max_tokens, self._prompter.context - self._others)
        return max(limit - len(self._tokens), 0)

    def piece(self) -> Piece | None:
        """What is new since the last piece, if anything."""
        texts, thoughts = self._reader.text.texts, self._reader.reasoning.texts
        before, self._sent = self._sent, (len(texts), len(thoughts), self._firm)
        if before == self._sent:
            return None
        new = slice(before[2], self._firm)
        return Piece(
            "".join(texts[before[0] :]),
            tuple(self._tokens[new]),
            tuple(self._logprobs[new]),
            "".join(thoughts[before[1] :]),
        )

    def take(self, logits: Logits) -> None:
        """Choose the token that follows `ids`. `logits` is neither changed nor kept."""
        if self.room == 0:
            return self.finish("length")
        token, self._rewound = self._sampler.sample(logits), False
        if token not in self._ends:
            self._tokens.append(token)
            if self.settings.logprobs is not None:
                self._logprobs.append(logprob(logits, token, self.settings.logprobs))
            self._weigh(token)
        elif self._waiting:
            self._apply_plan(ended=True)
        else:
            return self.finish("stop")
        if not self._rewound:
            self.ids.append(token)
        elif self._sampler.ids == self.ids:  # only this token went, so choose again from this row
            return self.take(logits)
        elif len(self._sampler.ids) < self._prompter.context:
            self.ids = list(self._sampler.ids)
        constraint = self._sampler.constraint
        if self._reader.stopped or (constraint and constraint.complete):
            self.finish("stop")
        elif self.room == 0:
            self.finish("length")
        return None

    def finish(self, reason: FinishReason) -> None:
        if self._finish is not None:
            return
        reader = self._reader
        self._release(len(self._tokens))
        self._firm = len(self._tokens)
        self._calls = reader.finish(whole=reason == "stop")[: self._plan.max_calls]
        self._finish = "tool_calls" if self._calls else "stop" if reader.stopped else reason
        if not self._calls and not reader.has_thought:
            self._on_end("".join(reader.text.texts), self._tokens)

    def reply(self) -> Reply:
        text = "".join(self._reader.text.texts)
        if self._finish == "stop" and not self._parsed:
            self._parsed = [self._plan.parse(text)]
        return Reply(
            text=text,
            reasoning="".join(self._reader.reasoning.texts),
            parsed=self._parsed[0] if self._parsed else None,
            tokens=list(self._tokens),
            finish_reason=self._finish,
            tool_calls=list(self._calls),
            logprobs=None if self.settings.logprobs is None else list(self._logprobs),
            stats=Stats(
                prompt_tokens=self._prompt_tokens,
                generated_tokens=len(self._tokens),
                reasoning_tokens=self._thought_tokens,
                dropped_messages=self._dropped,
                **asdict(self.work),
            ),
        )

    def _weigh(self, token: int) -> None:
        reader, count = self._reader, len(self._tokens)
        if self._waiting and reader.part is not Section.THOUGHT:
            probe = self._probe = self._probe or reader.probe()
            probe.push(token)
            if probe.part is Section.CALL and not self._plan.forced:
                self._waiting = False
            elif probe.part is not Section.THOUGHT:
                return self._weigh_lead(probe)
            self._probe = None
        self._release(count)
        self._lead = count
        strict = self._plan.call if self._sampler.constraint is None else None
        if strict and not self._plan.forced and reader.part is Section.CALL:
            self._constrain_call(strict)
        elif not (strict and reader.holding):
            self._firm = count
        return None

    def _weigh_lead(self, probe: Reader) -> None:
        count, thoughts = len(self._tokens), self._reader.thoughts
        headed = bool(thoughts and thoughts.header_end and self._reader.part is Section.LEAD)
        begun = bool(probe.text.texts) or probe.part is Section.CALL
        blank = not begun and not probe.holding
        if blank and (probe.part is Section.TEXT if headed else probe.after_thought):
            self._lead = count
        limit = _BLANK_TOKENS if blank else _LEAD_TOKENS
        if begun or count - self._read >= limit or (headed and self._lead == count):
            self._apply_plan()

    def _apply_plan(self, ended: bool = False) -> None:
        """The answer starts here, so it must be the forced call, or fit the schema."""
        plan, reader, thoughts = self._plan, self._reader, self._reader.thoughts
        self._waiting, self._probe, lead = False, None, self._resumption()
        if plan.forced:
            self._rewind(self._read, [*self._encode(lead), *plan.opening])
            reader.begin_call(plan.opening)
            self._sampler.constraint = plan.call
            return
        assert plan.text is not None
        headless = thoughts and thoughts.header_end and reader.part is not Section.TEXT
        if reader.part is Section.THOUGHT or (headless and self._lead == self._read):
            assert thoughts is not None
            self._rewind(self._read, self._encode(lead + thoughts.answer))
        elif ended or not plan.text.adopt(self._tokens[self._lead :]):
            self._rewind(self._lead, [])
        self._release(self._lead)
        reader.begin_exact(plan.spaced)
        self._release(len(self._tokens))
        self._firm = len(self._tokens)
        self._sampler.constraint = plan.text

    def _constrain_call(self, constraint: Constraint) -> None:
        """The model has begun a call to a strict function."""
        if not constraint.adopt(self._tokens[self._firm :]):
            thoughts = self._reader.thoughts
            lead = self._resumption() if thoughts and thoughts.header_end else ""
            self._rewind(self._firm, self._encode(lead))
            self._reader.begin_call([])
        self._sampler.constraint = constraint

    def _resumption(self) -> str:
        """What comes between the tokens that were read and an answer."""
        reader, thoughts = self._reader, self._reader.thoughts
        if thoughts and reader.part is Section.THOUGHT:
            return thoughts.gap + thoughts.close + thoughts.after
        return thoughts.after if thoughts and reader.after_thought else ""

    def _encode(self, text: str) -> list[int]:
        return marks.to_ids(self._prompter.tokenizer, text) if text else []

    def _rewind(self, count: int, added: Sequence[int]) -> None:
        """Keep this many tokens, and go on as if the model had then written `added`."""
        del self._tokens[count:], self._logprobs[count:]
        self._sampler.rewind(self._others + count, added)
        self._others += len(added)
        self._read, self._lead = min(self._read, count), min(self._lead, count)
        self._rewound = True

    def _release(self, count: int) -> None:
        reader = self._reader
        while self._read < count:
            thinking = reader.part is Section.THOUGHT
            reader.push(self._tokens[self._read])
            self._thought_tokens += thinking or reader.part is Section.THOUGHT
            self._read += 1
