"""Prompts for the trainers that generate, from data of any shape. Their ids only serve the counts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import JSON, json_array, values_of
from arrowfeed.engine.job import Job, Selection, carried
from arrowfeed.engine.report import Report, warn_of_losses
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.schema.columns.first_rows import holds_messages, quotes_messages
from arrowfeed.schema.columns.layouts import ColumnLayout, match_layout
from arrowfeed.schema.examples import Chats, Texts
from arrowfeed.schema.preferences import Labelled
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, shape_of
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.tokenizing import Tokenizing

PLAIN = "the prompt is plain text, without the tokenizer's chat template. For a user's turn, set as_chat=True"
NO_ANSWER = "the conversation does not end with an answer, so the column 'answer' is empty"
ROW_TOOLS = "the model is not shown the column 'tools', because TRL gives all rows the trainer's own `tools`"

CHAT_PARTS = ("messages", "conversations")
_CONTEXT = ("system", "history")
_LAYOUTS = (
    *(ColumnLayout((name,), _CONTEXT) for name in ("prompt", "messages", "conversations")),
    ColumnLayout(("instruction",), ("input", *_CONTEXT)),
    ColumnLayout(("text",)),
)
PROMPT_PARTS = frozenset(part for layout in _LAYOUTS for part in layout.parts)


def detect_prompts(table: pa.Table, settings: ShapeSettings) -> ExampleShape:
    names = match_layout(
        table, _LAYOUTS, settings.columns or {}, "prompt; messages; conversations; instruction; or text"
    )
    (part, column), *_ = names.items()
    context = {key: name for key, name in names.items() if key != part}
    if part in CHAT_PARTS or (
        part != "instruction"
        and (holds_messages(table, column) or (settings.as_chat and quotes_messages(table, column)))
    ):
        shape = shape_of(table, {"messages": column} | context, settings)
        return replace(
            shape,
            names={part if key == "messages" and part != "text" else key: name for key, name in shape.names.items()},
        )
    if part == "instruction" or settings.as_chat:
        return ExampleShape(
            kind="chat",
            names={"prompt" if part == "text" else part: column} | context,
            native=False,
            plain_columns=("prompt",),
        )
    notices = (PLAIN,) * (settings.has_chat_template and column != "prompt")
    return ExampleShape(
        kind="text", names={"text": column}, native=True, notices=notices, unread=tuple(context.values())
    )


@dataclass(frozen=True)
class PromptJob(Job):
    shape: ExampleShape
    tokenizing: Tokenizing
    adds_answer: bool
    copies: dict[str, str]
    """Further names for columns, under which reward functions want them."""
    answers: tuple[str, ...]
    """The columns that say what a right answer is, and so tell rows with one prompt apart."""
    reward_columns: tuple[str, ...]
    """The other columns that a reward may depend on, which is all but those that only number the rows."""

    kind = "grpo"
    keeps_columns = needs_all_columns = True

    @property
    def row_form(self) -> str:  # type: ignore[override]
        return "conversations" if self.shape.kind == "chat" else "plain prompts (as_chat makes them conversations)"

    @property
    def runs_own_code(self) -> bool:  # type: ignore[override]
        return self.tokenizing.runs_own_code

    def token_settings(self) -> dict[str, Any]:
        return {"shape": self.shape.settings(), "answer column": self.adds_answer, **self.tokenizing.settings}

    def row_settings(self) -> dict[str, Any]:
        return {"dataset_columns": self.copies}

    def examples(self, chunk: pa.Table, notes: Notes) -> Any:
        prompts, columns = super().examples(chunk, notes), [values_of(chunk[name]) for name in self.answers]
        answers = ["\n".join(str(value) for value in row if value is not None) for row in zip(*columns, strict=True)]
        return Labelled(prompts, np.array(answers, object)) if columns else prompts

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        examples = self.tokenizing.fit(self.shape.read(chunk, notes), notes)
        if isinstance(examples, Texts):
            texts, tokens = examples.texts, {"prompt": Ragged.from_strings(examples.texts)}
            lengths = pc.binary_length(texts).to_numpy()
        else:
            texts, tokens, lengths = self._without_answers(examples, notes)
        cause, fix = "there is no prompt, or nothing before its answer", "give the row a prompt"
        notes.reject(np.flatnonzero(lengths == 0), column=self.shape.columns[0], cause=cause, fix=fix)
        ids = self.tokenizing.encoder.encode(texts, notes, add_special_tokens=isinstance(examples, Texts))
        notes.count("totals", "tokens_in", ids.lengths[notes.usable(len(chunk))].sum())
        return np.arange(len(chunk)), {"prompt_ids": ids, **tokens}

    def _without_answers(self, chats: Chats, notes: Notes) -> tuple[pa.Array, dict[str, Ragged], np.ndarray]:
        """The rendered prompts, what to store of them, and their numbers of messages."""
        conversations, lengths = chats.conversations, chats.conversations.lengths
        answered = np.zeros(len(lengths), bool)
        if self.shape.names.keys() & CHAT_PARTS:  # An answer that ends a `prompt` is to be continued.
            answered[lengths > 0] = conversations.has_role("assistant")[conversations.offsets[1:][lengths > 0] - 1]
        prompts = conversations.first(lengths - answered)
        stored = {"prompt": json_array(self.tokenizing.spell(prompts)).storage}
        if self.adds_answer:
            notes.count("noticed", NO_ANSWER, (~answered & notes.usable(len(answered))).sum())
            answers = (
                conversations.messages(row)[-1].get("content") if has else "" for row, has in enumerate(answered)
            )
            stored["answer"] = pa.array([answer or "" for answer in answers], TEXT)
        self.tokenizing.renderer.render(prompts, notes)  # Only this form counts what the template leaves out.
        texts = self.tokenizing.prompts(Chats(conversations, lengths - answered), notes)
        return (
            texts,
            {name: Ragged.from_strings(values.cast(TEXT)) for name, values in stored.items()},
            lengths - answered,
        )

    def select(self, window: Window, notes: Notes) -> Selection:
        ids = window.lists("prompt_ids")

        def texts(name: str, at: np.ndarray) -> pa.Array:
            return window.lists(name).take(at).to_strings().cast(pa.string())

        def table(at: np.ndarray) -> pa.Table:
            columns, prompts = carried(window.source, window.rows[at]), texts("prompt", at)
            columns["prompt"] = pa.ExtensionArray.from_storage(JSON, prompts) if self.shape.kind == "chat" else prompts
            if self.adds_answer:
                columns["answer"] = texts("answer", at)
            columns |= {key: columns[column] for key, column in self.copies.items()}
            return pa.table({**columns, "prompt_ids": columns.get("prompt_ids", ids.take(at).to_arrow())})

        return Selection(window.rows, ids.lengths, np.zeros_like(ids.lengths), table)

    def arrange(self, selection: Selection, notes: Notes) -> Iterable[pa.Table]:
        [table] = super().arrange(selection, notes)
        if "tools" in table.column_names:
            notes.count("noticed", ROW_TOOLS, len(table) - table["tools"].null_count)
        return [table]

    def review(self, report: Report) -> None:
        warn_of_losses(report)
        if report.tokens_out == 0:
            raise DataError(f"The {report.name} dataset has no usable prompt. The first bad row is {report.skipped[0]}")
