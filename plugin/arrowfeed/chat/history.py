"""Where a conversation must be split, so that each answer is trained in the context that it has at inference.

An answer can share a row with later ones if their text starts with the text that ends at it. Otherwise the template
has rewritten history, and the answer ends a row of its own. A row whose last answer the template does not write after
its prompt is written as that prompt, followed by the answer.

Asking that of the whole outline takes time for the square of the answers. The usual template rewrites only what
follows the last question that has its answer, so it is asked about the conversation *abridged*: its head, which ends
before the first answer, and then its latest turns. That is done only if the template passes a probe, and a sample
of the rows is judged whole as well.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from arrowfeed.chat import probes
from arrowfeed.chat.answers import reasoning_of
from arrowfeed.chat.bound import BoundTemplate, answer_start
from arrowfeed.chat.outlines import Outline
from arrowfeed.chat.template import Message
from arrowfeed.schema.examples import TOOL_ROLES

PROMPT_KEPT = "answer written after its prompt, which the template would rewrite"
TRAILING = "the messages after the last trained answer are left out, because they would rewrite it"
OTHER_OPENING = (
    "an answer does not start as the chat template's generation prompt does, so its context differs from inference. "
    "See if `chat_template_kwargs`, such as enable_thinking, can make the two agree"
)

FEW_CUTS = 3
"""So many rows of a conversation are simply rendered whole."""
_MOST_VERDICTS = 100_000
_TURN_ROLES = frozenset(("user", "assistant", *TOOL_ROLES))
# A question, a plain answer, and an answer with a call and its result. A capital has reasoning.
_PROBES = ("qAqAqaqAqaqaqAqAqA", "qAqCCCCAqcCccaqCqCcAqaqCCA")
_PROBE_OF_CALLS = "qCqCqcqCCqCqAqCqCqA"


class Cut(NamedTuple):
    """One row: the first `length` messages. It trains the answers that the row before does not have."""

    length: int
    after_prompt: bool | str = False
    """The row's value of `AFTER_PROMPT`."""
    since: int = 0
    """The answer with which the abridged row goes on after the head. Up to its end, the row before has the same text.

    It is 0 for a row that is not abridged.
    """


class Cuts(NamedTuple):
    rows: list[Cut]
    head: int = 0
    has_other_opening: bool = False
    ends_untrained: bool = False
    """Whether the last row has no answer of its own."""
    obstacle: str = ""
    """Why the rows are not abridged, if the template is the reason."""
    moved: int | None = None
    """A message that the template writes in the part of a row that an earlier row has trained."""


class _Turn(NamedTuple):
    text: str
    """With which the row starts that ends at this answer."""
    after_prompt: bool | str = False
    has_other_opening: bool = False


class _Verdict(NamedTuple):
    is_kept: bool
    """Whether later messages leave the answer as it is."""
    after_prompt: bool | str = False
    has_other_opening: bool = False
    is_refused: bool = False


class _Chat:
    """Messages that are rendered from `since` after their head, and up to `stop`.

    With `calls_settle`, a call whose result a question follows is taken to change no more, like a plain answer.
    """

    def __init__(
        self,
        messages: list[Message],
        answers: list[int],
        own: BoundTemplate,
        spare: BoundTemplate | None,
        *,
        calls_settle: bool,
    ) -> None:
        self.messages, self.answers, self._own, self._spare = messages, answers, own, spare
        self.calls_settle = calls_settle
        roles = [message["role"] for message in messages]
        self.head = next(
            (at for at, pair in enumerate(pairwise(roles), 1) if pair == ("user", "assistant")), len(roles)
        )
        self._latest: dict[tuple[int, int], _Turn | None] = {}

    def since(self, answer: int, stop: int) -> int:
        """Return the last answer that is taken not to change when the messages after `answer` are added."""
        previous, settled = self._earlier_answers[answer]
        since = previous if self._outside_loops[answer] == self._outside_loops[stop] else settled
        return since if since > self.head else 0

    @cached_property
    def _earlier_answers(self) -> list[tuple[int, int]]:
        """Return for each message the answer before it, and the last one that a question has settled."""
        found, previous, settled = [(0, 0)], 0, 0
        for at, (message, following) in enumerate(pairwise(self.messages)):
            if message["role"] == "assistant":
                previous = at
            is_plain_answer = message["role"] == "assistant" and not message.get("tool_calls")
            ends_round = is_plain_answer or (self.calls_settle and message["role"] in TOOL_ROLES)
            if ends_round and following["role"] == "user":
                # A user's message with a marker in it may be a tool's result to the template.
                has_marker = any(marker in str(following.get("content")) for marker in self._own.template.markers)
                settled = settled if has_marker else previous
            found.append((previous, settled))
        return found

    @cached_property
    def _outside_loops(self) -> list[int]:
        """Return before each message how many were neither a call nor a result."""
        in_loop = (each["role"] in TOOL_ROLES or bool(each.get("tool_calls")) for each in self.messages)
        return list(accumulate((not flag for flag in in_loop), initial=0))

    def verdict(self, since: int, answer: int, stop: int) -> _Verdict:
        turn, later = self.turn(since, answer + 1), self.turn(since, stop)
        if turn is None or later is None:
            return _Verdict(True, is_refused=True)
        is_kept = turn.after_prompt is not True and later.text.startswith(
            _without_closing(turn.text, self._own.eos_token)
        )
        return _Verdict(is_kept, turn.after_prompt, turn.has_other_opening)

    def turn(self, since: int, stop: int) -> _Turn | None:
        """Return None if the template refuses the messages."""
        if (key := (since, stop)) not in self._latest:
            self._latest = dict(list(self._latest.items())[-3:])
            messages = self.messages[: self.head] + self.messages[since:stop] if since else self.messages[:stop]
            if (text := self._own.text_if_accepted(messages)) is None:
                self._latest[key] = None
            else:
                is_answer = stop < len(self.messages) or stop - 1 == self.answers[-1]
                self._latest[key] = self._as_served(messages, text) if is_answer else _Turn(text)
        return self._latest[key]

    def _as_served(self, messages: list[Message], text: str) -> _Turn:
        own, reasoning = self._own, reasoning_of(messages[-1])
        prompt = own.text_if_accepted(messages[:-1], prompt=True) or ""
        continues = text.startswith(prompt)
        if continues and all(label in text for label in reasoning):
            return _Turn(text)
        history = own.text_if_accepted(messages[:-1]) or ""
        if not continues and _rewrites_its_prompt(history, prompt, text):
            return _Turn(prompt, after_prompt=True)
        # Some templates prompt with an opening that they never write in a finished turn, or write no turn's reasoning.
        for writer in filter(None, (self._spare, own)):
            before, turn = (writer.text_if_accepted(each) or "" for each in (messages[:-1], messages))
            start = answer_start(history, prompt, before, turn)
            if start is None or probes.labels_in(turn[:start]) - probes.labels_in(before):
                continue
            if not continues or all(label in turn[start:] for label in reasoning):
                return _Turn(prompt + turn[start:], writer.template.source)
        return _Turn(text, has_other_opening=not continues)


class Splitter:
    """Finds the cuts under one template. The `spare` one, TRL's training template, writes what it cannot."""

    def __init__(self, own: BoundTemplate, spare: BoundTemplate | None) -> None:
        self._own, self._spare = own, spare
        self._verdicts: dict[tuple[object, ...], _Verdict] = {}

    def cuts(self, outline: Outline, runner: BoundTemplate, *, abridges: bool) -> Cuts:
        """`runner` is the form of the template that renders the outline."""
        messages = outline.messages
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and outline.trained[at]]
        asks_after_result = any(one["role"] in TOOL_ROLES and two["role"] == "user" for one, two in pairwise(messages))
        calls_settle = abridges and asks_after_result and len(answers) > FEW_CUTS and self._calls_settle
        chat = _Chat(messages, answers, runner, self._spare, calls_settle=calls_settle)
        if not answers or (whole := chat.turn(0, len(messages))) is None:
            return Cuts([Cut(len(messages))])
        cuts = self._cuts(chat, outline, abridges=abridges)
        return cuts._replace(moved=_moved_message(messages, whole.text, cuts))

    def _cuts(self, chat: _Chat, outline: Outline, *, abridges: bool) -> Cuts:
        if not abridges or len(chat.answers) <= FEW_CUTS:
            return _whole_cuts(chat)
        if chat.calls_settle or self._can_abridge:
            cuts = _abridged_cuts(chat, partial(self._verdict, chat, outline.forms))
            if cuts is not None and _sample_agrees(chat, cuts):
                return cuts
        return _whole_cuts(chat)._replace(obstacle="the template looks beyond the latest turns")

    def _verdict(self, chat: _Chat, forms: list[str], since: int, answer: int, stop: int) -> _Verdict:
        """Most turns are like many others, in this conversation and in the next."""
        ends_trained = stop - 1 <= chat.answers[-1]
        key = (*forms[: chat.head if since else 0], *forms[since:stop], stop - answer, ends_trained)
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = chat.verdict(since, answer, stop)
        return verdict

    @cached_property
    def _can_abridge(self) -> bool:
        return self._passes_probes(_PROBES, calls_settle=False)

    @cached_property
    def _calls_settle(self) -> bool:
        """Under gpt-oss they do not, since any later final answer takes their reasoning away."""
        return self._passes_probes((*_PROBES, _PROBE_OF_CALLS), calls_settle=True)

    def _passes_probes(self, conversations: Sequence[str], *, calls_settle: bool) -> bool:
        """Return whether made-up conversations get the same cuts and the same texts when they are abridged."""
        if self._own.apply:
            return False
        for kinds in conversations:
            messages = probes.conversation(kinds, self._own.habits.usual_call)
            answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            chat = _Chat(messages, answers, self._own, self._spare, calls_settle=calls_settle)
            if (cuts := _abridged_cuts(chat, chat.verdict)) is None:
                continue  # The template refuses such a conversation.
            if [cut._replace(since=0) for cut in cuts.rows] != _whole_cuts(chat).rows:
                return False
            if not all(_can_be_joined(chat, *pair) for pair in pairwise(cuts.rows)):
                return False
        return True


def _whole_cuts(chat: _Chat) -> Cuts:
    verdicts, stop = [], len(chat.messages)
    for answer in reversed(chat.answers):
        verdicts.append(chat.verdict(0, answer, stop))
        stop = stop if verdicts[-1].is_kept else answer + 1
    return _cuts(chat, verdicts[::-1])


def _abridged_cuts(chat: _Chat, judge: Callable[[int, int, int], _Verdict]) -> Cuts | None:
    """Compare each answer with the next one only. Return None if the template refuses an abridged row."""
    stops = [*(answer + 1 for answer in chat.answers[1:]), len(chat.messages)]
    verdicts = [judge(chat.since(at, stop), at, stop) for at, stop in zip(chat.answers, stops, strict=True)]
    # Some templates refuse a greeting alone, for want of a question. That is not the fault of abridging.
    if any(verdict.is_refused for verdict in verdicts[bisect_left(chat.answers, chat.head) :]):
        return None
    cuts = _cuts(chat, verdicts)
    if len(cuts.rows) <= FEW_CUTS:
        return cuts
    later = [cut._replace(since=chat.since(before.length - 1, cut.length)) for before, cut in pairwise(cuts.rows)]
    return cuts._replace(rows=[cuts.rows[0], *later], head=chat.head)


def _cuts(chat: _Chat, verdicts: list[_Verdict]) -> Cuts:
    length = len(chat.messages)
    rows = [
        Cut(answer + 1, verdict.after_prompt)
        for answer, verdict in zip(chat.answers, verdicts, strict=True)
        if not verdict.is_kept or answer + 1 == length
    ]
    rest = [] if rows and rows[-1].length == length else [Cut(length)]
    has_other_opening = any(verdict.has_other_opening for verdict in verdicts)
    return Cuts(rows + rest, 0, has_other_opening, ends_untrained=bool(rest) and not verdicts[-1].is_kept)


def _moved_message(messages: list[Message], text: str, cuts: Cuts) -> int | None:
    """Return the first message that `text` has before the end of the row before its own.

    DeepSeek's templates gather all the system messages at the start.
    """

    def place(at: int) -> int:
        return max(map(text.rfind, probes.labels_in(str(messages[at]))), default=-1)

    for before, cut in pairwise(cuts.rows):
        for at in range(before.length, cut.length):
            if messages[at]["role"] not in _TURN_ROLES and 0 <= place(at) < place(before.length - 1):
                return at
    return None


def _sample_agrees(chat: _Chat, cuts: Cuts) -> bool:
    """Judge the first answer of some rows whole: of the last row, and of those with the most answers."""
    starts = [0, *(cut.length for cut in cuts.rows)]
    firsts = [bisect_left(chat.answers, start) for start in starts]
    rows = [(stop - first, first, cut) for (first, stop), cut in zip(pairwise(firsts), cuts.rows, strict=True)]
    rows = [row for row in rows if row[0]]
    longest = sorted((row for row in rows[:-1] if row[0] > 1), key=lambda row: row[0])[-(FEW_CUTS - 1) :]
    for _, first, cut in [*longest, rows[-1]]:
        answer = chat.answers[first]
        verdict = chat.verdict(0, answer, cut.length)
        agrees = verdict.after_prompt == cut.after_prompt if answer + 1 == cut.length else verdict.is_kept
        if not agrees or verdict.has_other_opening > cuts.has_other_opening:
            return False
    return True


def _can_be_joined(chat: _Chat, before: Cut, cut: Cut) -> bool:
    """Return whether a probe's row is the row before it up to the answer `since`, and from there the abridged row."""
    if not cut.since:
        return True
    turns = [chat.turn(0, before.length), chat.turn(cut.since, cut.length), chat.turn(0, cut.length)]
    (start, _, _), (_, _, rest), (own_start, _, own_rest) = (
        (turn.text if turn else "").partition(probes.label(cut.since)) for turn in turns
    )
    return (start, rest) == (own_start, own_rest)


def _rewrites_its_prompt(history: str, prompt: str, turn: str) -> bool:
    """gpt-oss drops the reasoning of tool calls once their final answer is there."""
    return prompt.startswith(history) and not turn.startswith(history) and prompt.removeprefix(history) in turn


def _without_closing(text: str, eos_token: str | None) -> str:
    """An EOS after the turn's own end marker closes the whole text. One right after a label is that end marker."""
    rest = text.rstrip().removesuffix(eos_token or "")
    return text if rest == text.rstrip() or rest.rstrip()[-1:].isdigit() else rest
