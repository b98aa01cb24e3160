"""The input rows of one source that are trained on, as plain rows for other tools.

A file holds rows of one `Form`, because TRL decides by the first row how to read all of them. Its shapes have no flag
for an answer that is not trained. It goes into a prompt instead, so a chat gives a row for each run of trained ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import Row, rows_from_table
from arrowfeed.engine.window import StoredTokens
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.planning.parts import SourceJob
from arrowfeed.schema.clean_rows import clean_preferences, clean_rows, template_inputs
from arrowfeed.schema.examples import Chats, Conversations
from arrowfeed.schema.in_loss import answers_in_loss, left_out_in_part
from arrowfeed.schema.preferences import Labelled

_PAIR = ("prompt", "completion")
_OPENAI_TEMPLATE = """\
{% for message in messages %}<{{ message.role }}>{{ message.reasoning_content }}{{ '' + (message.content or '') }}
{% for call in message.tool_calls or [] %}{{ call.id + call.type + call.function.name + call.function.arguments }}
{% endfor %}{% if message.role == 'tool' %}{{ '' + message.tool_call_id }}{% endif %}{% endfor %}
{% for tool in tools or [] %}{{ tool.type + tool.function.name }}{{ tool.function | tojson }}{% endfor %}"""
"""It accepts only OpenAI's layout, with ids and with arguments as text, so fitting messages to it gives that layout."""


@dataclass(frozen=True)
class Form:
    """What rows must have in common to be read by one run of stock TRL."""

    columns: tuple[str, ...]
    is_chat: bool
    assistant_only_loss: bool | None = None
    completion_only_loss: bool | None = None

    def with_prompts(self) -> "Form":
        return replace(self, columns=_PAIR, completion_only_loss=True)


@dataclass(frozen=True)
class RowFindings:
    """What some rows hold that decides how all the rows of their file are written."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keys that they have and that TRL then needs in every row, with the value for a row that lacks one."""
    needs_prompts: bool = False
    interrupted: Mapping[str, int] = field(default_factory=dict)
    """By a source's alias, a row with a trained answer before an untrained one. Its first plain row then ends early,
    and some templates write a last answer in another way, so the comparison with TRL must include such a row."""

    def __or__(self, other: "RowFindings") -> "RowFindings":
        defaults, interrupted = {**self.defaults, **other.defaults}, {**self.interrupted, **other.interrupted}
        return RowFindings(defaults, self.needs_prompts or other.needs_prompts, interrupted)


class PlainSource(ABC):
    form: Form

    def __init__(self, part: SourceJob, tokens: StoredTokens) -> None:
        self.part, self._tokens = part, tokens
        self.job: Any = part.job

    def are_trained(self, rows: np.ndarray) -> np.ndarray:
        """Return which of these chosen rows the job does not drop, as it does a bad one or one that is too long."""
        return np.isin(np.arange(len(rows)), self.job.select(self._tokens.window(rows), Notes()).rows)

    @abstractmethod
    def findings(self, rows: np.ndarray) -> RowFindings:
        """Raise for a row that cannot be written."""

    @abstractmethod
    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        """Return the plain rows that each of these input rows gives."""

    def own_columns(self, rows: np.ndarray) -> list[Row]:
        """Return the values of `keep_columns`, and of the columns that the trainer reads."""
        dataset = self.part.inputs.dataset
        names = [name for name in dataset.column_names if name in (*self.part.kept, *self.job.defaults)]
        return rows_from_table(DatasetRows(dataset, names).take(rows)) if names else [{}] * len(rows)


class SupervisedSource(PlainSource):
    """It keeps the source's shape, for a loss that is not by turn."""

    def __init__(self, part: SourceJob, tokens: StoredTokens) -> None:
        super().__init__(part, tokens)
        shape, self.loss = self.job.shape, self.job.labeller.loss
        self.tokenizing = self.job.labeller.tokenizing
        if shape.kind.endswith("pairs"):
            self.form = Form(_PAIR, shape.is_conversational, False, self.loss.completion_only)
        else:
            self.form = Form(("messages" if shape.is_conversational else "text",), shape.is_conversational, False)

    def examples(self, rows: np.ndarray) -> Any:
        return self.tokenizing.fit_answers([self._scored(rows)], Notes())[0]

    def _scored(self, rows: np.ndarray) -> Any:
        examples = self.job.examples(self.part.inputs.take(rows), Notes())
        return self.job.labeller.scored(examples, Notes())

    def findings(self, rows: np.ndarray) -> RowFindings:
        if not self.form.is_chat:
            return RowFindings()
        conversations = self.examples(rows).conversations
        left_out = left_out_in_part(conversations) & conversations.scored
        cause = "an answer has the weight 0 while the questions are trained"
        self._refuse(rows[conversations.owners[left_out]], cause, "Set assistant_only_loss=True")
        is_context = (conversations.every_weight == 0) & ~conversations.has_role("assistant")
        cause = "a question has the weight 0 while others are trained"
        self._refuse(rows[conversations.owners[is_context]], cause, "Set assistant_only_loss=True")
        return _findings_in(conversations)

    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        return [[row] for row in _without_weights(self.examples(rows), self.tokenizing)]

    def _refuse(self, rows: np.ndarray, cause: str, fix: str) -> None:
        if len(rows):
            place = locate_row(self.part.inputs.dataset, int(rows[0]))
            raise DataError(f"{place}: {cause}, which plain rows cannot say. {fix}.")


class TurnSource(SupervisedSource):
    """Chats of which only answers are trained. They are whole `messages` if all answers of their file are."""

    def __init__(self, part: SourceJob, tokens: StoredTokens) -> None:
        super().__init__(part, tokens)
        # With a loss by turn, TRL would not give the last answer the prompt of the model's own template.
        self.form = Form(_PAIR, True, False, True) if self.loss.last_turn_only else Form(("messages",), True, True)

    def findings(self, rows: np.ndarray) -> RowFindings:
        conversations = self.examples(rows).conversations
        in_loss, fix = answers_in_loss(conversations), 'The dialect "openai" writes it with weights'
        in_part = left_out_in_part(conversations) & in_loss
        self._refuse(rows[conversations.owners[in_part]], "a part of an answer has the weight 0", fix)
        answers = conversations.has_role("assistant")
        is_trained, owners = in_loss[answers], conversations.owners[answers]
        interrupted = owners[1:][is_trained[:-1] & ~is_trained[1:] & (owners[:-1] == owners[1:])]
        example = {self.part.source.alias: int(rows[interrupted[0]])} if len(interrupted) else {}
        return replace(_findings_in(conversations), needs_prompts=not is_trained.all(), interrupted=example)

    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        conversations = self.examples(rows).conversations
        whole = _without_weights(Chats(conversations), self.tokenizing)
        if form.columns != _PAIR:
            return [[row] for row in whole]
        in_loss, offsets = answers_in_loss(conversations), conversations.offsets
        cause = "the chat opens with a trained answer, so it has no prompt, and other chats need one"
        self._refuse(rows[in_loss[offsets[:-1]]], cause, 'Use the dialect "openai"')
        return [_runs_of_answers(row, in_loss[start:]) for row, start in zip(whole, offsets, strict=False)]


class OpenAISource(SupervisedSource):
    """Chats in OpenAI's layout, whatever the model's template wants, with the weight 0 where they are not trained."""

    def __init__(self, part: SourceJob, tokens: StoredTokens, processing_class: Any) -> None:
        super().__init__(part, tokens)
        self.form, self._renderer = Form(("messages",), True, True), Renderer(processing_class, _OPENAI_TEMPLATE)

    def findings(self, rows: np.ndarray) -> RowFindings:
        conversations = self._scored(rows).conversations
        in_part = np.flatnonzero(left_out_in_part(conversations) & answers_in_loss(conversations))
        lost = [at for at in in_part if any(kind != "text" and not own for kind, _, own in conversations.stretches(at))]
        cause = "an answer's reasoning or calls have the weight 0"
        self._refuse(rows[conversations.owners[lost]], cause, "Give that weight to the whole message")
        return _findings_in(conversations)

    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        conversations = self._renderer.fit(self._scored(rows).conversations, Notes())
        messages, in_loss = conversations.flat_messages(), answers_in_loss(conversations)
        for at in np.flatnonzero(conversations.has_role("assistant") & ~in_loss).tolist():
            messages[at]["weight"] = 0
        for at in np.flatnonzero(left_out_in_part(conversations) & in_loss).tolist():
            texts = [each for each in conversations.stretches(at) if each.kind == "text"]
            messages[at]["content"] = [{"type": "text", "text": text, "weight": int(own > 0)} for _, text, own in texts]
        bounds = enumerate(pairwise(conversations.offsets))
        return [[{"messages": messages[slice(*own)]} | template_inputs(conversations, row)] for row, own in bounds]


class PreferenceSource(PlainSource):
    """KTO's pairs become labelled answers and reward's prompts join their answers, so that all sources fit together."""

    def __init__(self, part: SourceJob, tokens: StoredTokens) -> None:
        super().__init__(part, tokens)
        columns = {"dpo": ("prompt", "chosen", "rejected"), "kto": (*_PAIR, "label"), "reward": ("chosen", "rejected")}
        self.form = Form(columns[self.job.kind], self.job.shape.sides[0].is_conversational)

    def findings(self, rows: np.ndarray) -> RowFindings:
        columns = self.part.inputs.dataset.column_names
        margins = RowFindings({name: value for name, value in self.job.defaults.items() if name in columns})
        if not self.form.is_chat:
            return margins
        examples = self.job.read(self.part.inputs.take(rows), Notes())
        chats: Any = examples.answers if isinstance(examples, Labelled) else examples.chosen
        return margins | _findings_in(chats.conversations)

    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        examples = self.job.read(self.part.inputs.take(rows), Notes())
        return list(map(self._in_one_shape, clean_preferences(examples, self.job.tokenizing.spell)))

    def _in_one_shape(self, row: Row) -> list[Row]:
        if "label" in row:
            return [row]
        prompt, chosen, rejected = row.pop("prompt", []), row.pop("chosen"), row.pop("rejected")
        if self.job.kind == "kto":
            answers = ((chosen, True), (rejected, False))
            return [{"prompt": prompt, "completion": answer} | row | {"label": label} for answer, label in answers]
        if self.job.kind == "reward":
            return [{"chosen": prompt + chosen, "rejected": prompt + rejected} | row]
        return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} | row]


class PromptSource(PlainSource):
    """The trainer's rows are plain already, and keep all columns for the reward functions."""

    def __init__(self, part: SourceJob, tokens: StoredTokens) -> None:
        super().__init__(part, tokens)
        self.form = Form(("prompt",), self.job.shape.is_conversational)

    def findings(self, rows: np.ndarray) -> RowFindings:
        return RowFindings()

    def written(self, rows: np.ndarray, form: Form) -> list[list[Row]]:
        window = self._tokens.window(rows, partial(DatasetRows(self.part.inputs.dataset).take, rows))
        table = self.job.select(window, Notes()).gather(np.arange(len(rows)))
        return [[row] for row in rows_from_table(table.drop_columns("prompt_ids"))]


def _findings_in(conversations: Conversations) -> RowFindings:
    variables = conversations.template_kwargs
    has_variables = variables is not None and variables.null_count < len(variables)
    return RowFindings({"chat_template_kwargs": {}} if has_variables else {})


def _without_weights(examples: Any, tokenizing: Any) -> list[Row]:
    if isinstance(examples, Chats):
        examples = replace(examples, conversations=replace(examples.conversations, weights=None))
    return clean_rows(examples, spell=tokenizing.spell)


def _runs_of_answers(row: Row, in_loss: np.ndarray) -> list[Row]:
    """Return a prompt and a completion for each run of trained answers that no other answer interrupts."""
    messages, rows, start = row.pop("messages"), [], None
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if not in_loss[at]:
            start = None
            continue
        if start is None:
            start = at
            rows.append({"prompt": messages[:start], "completion": []} | row)
        rows[-1]["completion"] = messages[start : at + 1]
    return rows
