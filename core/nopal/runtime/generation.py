"""One reply: it takes rows of logits, samples, and decides when its plan applies and it ends."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from nopal.engine.spans import Span
from nopal.errors import ContextError
from nopal.runtime.plans import ReplyPlan
from nopal.runtime.prompts import Prompter
from nopal.runtime.reply import CallDelta, FinishReason, Piece, Reply, Stats, Work
from nopal.runtime.transcript import Transcript
from nopal.sampling.grammar import Constraint
from nopal.sampling.options import Logits, ReplySettings
from nopal.sampling.sampler import Sampler, logprob
from nopal.text import marks
from nopal.text.events import Kind
from nopal.text.reader import Reader, Section

_LEAD_TOKENS = 64  # the most that may pass before it is clear what the model is writing
_BLANK_TOKENS = 4


class Generation:
    """Passive: it knows no cache, lock or thread. Until it is `done`, its request evaluates `ids`
    and gives it the logits that follow them. `ids` only grows, or else is replaced by a new list.

    A grammar waits while the model may be thinking, or starting a call of its own. Those tokens are
    sampled freely, and shown only once they are firm. If they turn out to start what the grammar
    forbids, they are taken back.
    """

    def __init__(
        self,
        prompter: Prompter,
        prompt: list[int],
        plan: ReplyPlan,
        settings: ReplySettings,
        *,
        dropped: int = 0,
        spans: Sequence[Span] = (),
        on_end: Callable[[str, list[int]], None] = lambda text, tokens: None,
    ) -> None:
        self.settings, self.spans = settings, spans
        self.sampler = Sampler(settings, prompt)
        self.work = Work()  # for its request to fill in
        self._prompter, self._plan = prompter, plan
        self._on_end, self._dropped = on_end, dropped
        self._bound = plan.forced or plan.text is not None  # to a call, or to a format
        stops = () if self._bound else settings.stop
        self._stop_tokens = prompter.control_tokens(stops)
        self.ends = prompter.template.end_tokens | self._stop_tokens
        self._transcript = Transcript(
            prompter.tokenizer,
            stops,
            call_id=prompter.template.call_syntaxes[0].call_id,
            max_calls=plan.max_calls,
            spaced=plan.spaced,
            thought_ends=[plan.thoughts.close] if plan.thoughts else [],
        )
        self._reader = self._new_reader()
        self._tokens: list[int] = []
        self._others = len(prompt)  # the ids that the model did not choose
        self._limit = min(settings.max_tokens, prompter.context - self._others)
        self._firm = 0  # how many tokens will stay
        self._thought_tokens: list[int] = []  # their places
        self._lead_start = 0  # the place of the first token that is after any thought
        self._sent = (0, 0, 0, 0, 0)  # what has gone out in pieces, as `piece` counts it
        self._finish: FinishReason | None = None
        self._parsed: list[Any] = []  # its one value, once known
        self._waiting = self.constrained
        self._rewound = False
        may_think = plan.thoughts is not None and plan.place in ("start", "thought")
        if self._bound and not may_think and (plan.forced or not plan.functions):
            self._take_back(plan.forced)
        self.ids = list(self.sampler.ids)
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
        so_far, sent = self._transcript, self._sent
        return (len(so_far.texts), len(so_far.thoughts), len(so_far.deltas)) != sent[:3]

    @property
    def room(self) -> int:
        """The most rows of logits that it may yet take, unless it takes tokens back."""
        return max(self._limit - len(self._tokens), 0)

    def piece(self) -> Piece | None:
        """What is new since the last piece, if anything."""
        so_far, before = self._transcript, self._sent
        texts, thoughts, deltas, scores = (
            so_far.texts,
            so_far.thoughts,
            so_far.deltas,
            so_far.logprobs,
        )
        self._sent = len(texts), len(thoughts), len(deltas), len(scores), self._firm
        if before == self._sent:
            return None
        return Piece(
            "".join(texts[before[0] :]),
            tuple(self._tokens[before[4] : self._firm]),
            tuple(scores[before[3] :]),
            "".join(thoughts[before[1] :]),
            _joined(deltas[before[2] :]) if len(deltas) > before[2] else (),
        )

    def take(self, logits: Logits) -> None:
        """Choose the token that follows `ids`. `logits` is neither changed nor kept."""
        tokens, reader = self._tokens, self._reader
        if len(tokens) >= self._limit:
            return self.finish("length")
        token, self._rewound = self.sampler.sample(logits), False
        if token not in self.ends:
            start, section = reader.length, reader.section
            reader.push(token)
            if section is Section.THOUGHT or reader.section is Section.THOUGHT:
                self._thought_tokens.append(len(tokens))
            tokens.append(token)
            if self.settings.logprobs is not None:
                score = logprob(logits, token, self.settings.logprobs)
                self._transcript.scored.append((start, reader.length, score))
            if self._waiting:
                self._weigh(section)
            if not self._waiting:
                self._transcript.add(self._reader.events)
                self._firm = len(tokens)
        elif self._waiting and (self._bound or reader.call is not None):
            self._take_back(self._plan.forced or reader.call is not None)
        if self._rewound:
            if self.sampler.ids == self.ids:  # only this token went, so choose again from this row
                return self.take(logits)
            if len(self.sampler.ids) < self._prompter.context:
                self.ids = list(self.sampler.ids)
        elif token in self.ends:
            if token in self._stop_tokens:
                self._transcript.stop = self._prompter.tokenizer.token(token)
            return self.finish("stop")
        else:
            self.ids.append(token)
        constraint = self.sampler.constraint
        if self._transcript.over or (constraint and constraint.complete):
            self.finish("stop")
        elif len(tokens) >= self._limit:
            self.finish("length")
        return None

    def finish(self, reason: FinishReason) -> None:
        if self._finish is not None:
            return
        reader, so_far = self._reader, self._transcript
        reader.finish(whole=reason == "stop")
        so_far.add(reader.events)
        so_far.finish(reader.length if reader.section is Section.TEXT else -1)
        self._firm = len(self._tokens)
        reason = "stop" if so_far.over else reason
        self._finish = "tool_calls" if so_far.calls and reason == "stop" else reason
        if not so_far.calls and not reader.led:
            self._on_end("".join(so_far.texts), self._tokens)

    def reply(self) -> Reply:
        so_far = self._transcript
        text = "".join(so_far.texts)
        if self._finish == "stop" and not self._parsed:
            self._parsed = [self._plan.parse(text)]
        return Reply(
            text=text,
            reasoning="".join(so_far.thoughts),
            parsed=self._parsed[0] if self._parsed else None,
            tokens=list(self._tokens),
            finish_reason=self._finish,
            stop=so_far.stop,
            tool_calls=list(so_far.calls),
            logprobs=None if self.settings.logprobs is None else list(so_far.logprobs),
            stats=Stats(
                prompt_tokens=self._prompt_tokens,
                generated_tokens=len(self._tokens),
                reasoning_tokens=len(self._thought_tokens),
                dropped_messages=self._dropped,
                **asdict(self.work),
            ),
        )

    def _new_reader(self) -> Reader:
        plan = self._plan
        return Reader(
            self._prompter.tokenizer,
            strip_prefix=plan.new_message and plan.text is None,
            place=plan.place,
            continuing=not plan.new_message,
            thoughts=plan.thoughts,
            syntaxes=self._prompter.template.call_syntaxes if plan.functions else (),
            functions=plan.functions,
            shown=self._transcript.controls,
        )

    def _weigh(self, before: Section) -> None:
        """See whether the latest token shows what the model is writing."""
        plan, reader, count = self._plan, self._reader, len(self._tokens)
        thinking = reader.section is Section.THOUGHT
        if before is Section.THOUGHT or reader.section is not before:
            self._lead_start = count
        if reader.call is not None and not thinking:
            if plan.call is None:
                self._waiting = False
            elif plan.forced or not self._adopt(plan.call, reader.call):
                self._take_back(True)
            return
        blank = not (reader.held.strip() or reader.in_character)
        if self._bound and not thinking:
            said = "".join(text for kind, text, _ in reader.events if kind is Kind.TEXT)
            if said or count - self._lead_start >= (_BLANK_TOKENS if blank else _LEAD_TOKENS):
                if not plan.forced and said and self._adopt(plan.text, said + reader.held):
                    return reader.verbatim(keep=True)
                return self._take_back(plan.forced)
            blank &= reader.led and not (plan.forced and reader.section is Section.TEXT)
        if blank:
            self._transcript.add(reader.events)
            self._firm = count

    def _adopt(self, constraint: Constraint | None, text: str) -> bool:
        """Go on under the grammar, if what the model has begun fits it."""
        spell = self._prompter.grammars.tokenize
        ids = [id for r in marks.runs(text) for id in (spell(r) if isinstance(r, str) else [r])]
        if constraint is None or self._reader.in_character or not constraint.adopt(ids):
            return False
        self.sampler.constraint, self._waiting = constraint, False
        return True

    def _take_back(self, call: bool) -> None:
        """Keep the firm tokens, and go on as if the model had then begun a call, or an answer."""
        plan, count, transcript = self._plan, self._firm, self._transcript
        if call and plan.call is None:  # it ended a thought with a call, which no grammar binds
            return
        for _ in range(len(self._tokens) - count if self.settings.logprobs is not None else 0):
            transcript.scored.pop()
        del self._tokens[count:]
        self._thought_tokens = [place for place in self._thought_tokens if place < count]
        self._reader = reader = self._new_reader()
        for token in self._tokens:
            reader.push(token)
        reader.events.clear()
        added = self._encode(reader.resumption(answer=not call))
        if call and plan.call and plan.call.adopt(plan.opening):
            added += plan.opening
        for token in added:
            reader.push(token)
        if not call:
            reader.verbatim(keep=False)
        self.sampler.rewind(self._others + count, added)
        self.sampler.constraint = plan.call if call else plan.text
        self._others += len(added)
        self._limit = min(self.settings.max_tokens, self._prompter.context - self._others)
        self._waiting, self._rewound = False, True

    def _encode(self, text: str) -> list[int]:
        return marks.to_ids(self._prompter.tokenizer, text) if text else []


def _joined(deltas: Sequence[CallDelta]) -> tuple[CallDelta, ...]:
    runs = (list(run) for _, run in groupby(deltas, lambda delta: delta.index))
    return tuple(replace(run[0], arguments="".join(d.arguments for d in run)) for run in runs)
