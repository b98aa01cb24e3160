"""GRPO's prompts, from data of any shape. TRL tokenizes them itself, so here that only checks and counts them."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, List, Value

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import JSON, json_array, values_of
from arrowfeed.engine.job import Job, Selection, carried
from arrowfeed.engine.report import Report, warn_of_losses
from arrowfeed.engine.streams import head_of
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.features import ExactJson, exact_features
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.planning.prepare import Mixing
from arrowfeed.planning.sources import MixedSource, Mixture, unwrapped
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.schema.columns.first_rows import first_roles, holds_messages, quotes_messages
from arrowfeed.schema.columns.layouts import ColumnLayout, match_layout
from arrowfeed.schema.content import is_bookkeeping
from arrowfeed.schema.examples import Chats, Texts
from arrowfeed.schema.preferences import Labelled
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, detected, shape_of
from arrowfeed.schema.values import TEXT
from arrowfeed.settings.options import TRLOptions, options_of, run_for
from arrowfeed.tasks.tokenizing import Tokenizing

PLAIN = "the prompt is plain text, without the tokenizer's chat template. For a user's turn, set as_chat=True"
NO_ANSWER = "the conversation does not end with an answer, so the column 'answer' is empty"
ROW_TOOLS = "the model is not shown the column 'tools', because GRPO gives all rows the trainer's own `tools`"

_GIVEN_BY_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_MOST_STREAM_ROWS = 10_000
_CHATS = ("messages", "conversations")
_ANSWERS = ("answer", "solution", "ground_truth", "completion", "output")
_CONTEXT = ("system", "history")
_LAYOUTS = (
    *(ColumnLayout((name,), _CONTEXT) for name in ("prompt", "messages", "conversations")),
    ColumnLayout(("instruction",), ("input", *_CONTEXT)),
    ColumnLayout(("text",)),
)


def prepare_prompts(data: Any, processing_class: Any, args: Any, name: str, rewards: Any = ()) -> tuple[Any, Report]:
    """Rows with a `prompt`, its `prompt_ids` and the user's other columns. `rewards` are the trainer's, if known."""
    data, args = unwrapped(data, args, name)
    asked = {parameter.name for _, parameter in _parameters_of(rewards)}
    open_part = partial(_part, processing_class, name, asked)
    if isinstance(data, Mixture):
        prepared, report = Mixing(data, open_part, args, name).prepare()
    elif isinstance((part := open_part(MixedSource(alias=name, dataset=data), args)).inputs, DatasetRows):
        outcome = run_stored(SplitPlan(parts=[part], run=part.run))
        prepared, report = outcome.dataset, outcome.report
    else:
        outcome = run_streamed(SplitPlan(parts=[part], run=part.run))
        prepared, report = outcome.dataset, outcome.report
        if data.features is not None:
            prepared = prepared.cast(_stream_features(data.features, part.job))
    if isinstance(prepared, Dataset):
        prepared.info.features = exact_features(prepared.features)
    return prepared, report


def _stream_features(given: Features, job: Any) -> Features:
    """The user's columns keep their features, which a `map` alone would lose."""
    features = Features({**given, "prompt": ExactJson() if job.shape.kind == "chat" else Value("string")})
    if job.adds_answer:
        features["answer"] = Value("string")
    features.update({key: features[column] for key, column in job.copies.items()})
    features.setdefault("prompt_ids", List(Value("int32")))
    return features


def _part(processing_class: Any, name: str, asked: set[str], source: MixedSource, args: Any) -> SourceJob:
    """`asked` has the names of the reward functions' parameters."""
    dataset = source.dataset
    options, head, run = options_of(args, TRLOptions), head_of(dataset, name), run_for(args, name)
    parts = {part for layout in _LAYOUTS for part in layout.parts}
    settings = ShapeSettings(
        columns={part: column for part, column in (options.columns or {}).items() if part in parts},
        is_evaluation=name != "train",
        as_chat=options.as_chat,
        has_chat_template=bool(processing_class.chat_template),
    )
    shape = detected(head, settings, detect_prompts, [("prompt",), ("messages",)])
    has_answers = any(
        first_roles(head, shape.names[part])[-1:] == ["assistant"] for part in _CHATS if part in shape.names
    )
    adds_answer = has_answers and "answer" not in head.column_names
    copies = {key: column for key, column in (options.columns or {}).items() if key not in (*parts, "completion")}
    if missing := set(copies.values()) - {*head.column_names, *["answer"] * adds_answer}:
        raise DataError(
            f"dataset_columns names {min(missing)!r}, but the {name} dataset has {head.column_names}. Correct it."
        )
    named = (*_ANSWERS, *(options.columns or {}).values())
    answers = tuple(name for name in head.column_names if name in named and name not in shape.inputs)
    others = (name for name in head.column_names if name not in (*shape.columns, *answers))
    rewarded = tuple(name for name in others if name in asked or not is_bookkeeping(name))
    job = PromptJob(shape, Tokenizing(processing_class, shape), adds_answer, copies, answers, rewarded)
    if isinstance(dataset, Dataset):
        dataset = DatasetRows(dataset, [name for name in dataset.column_names if name in (*shape.inputs, *answers)])
    return SourceJob(source=source, job=job, run=run, inputs=dataset, head=head)


def check_reward_arguments(rewards: Any, columns: list[str]) -> None:
    """TRL would find a missing one only after it has generated."""
    for reward, parameter in _parameters_of(rewards):
        is_required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if inspect.isfunction(reward) and is_required and (name := parameter.name) not in (*columns, *_GIVEN_BY_TRL):
            raise DataError(
                f"The reward function {reward.__name__} takes {name!r}, but the data's columns are {columns}. "
                f"Name the one to give it in dataset_columns, as in {name}=COLUMN."
            )


def _parameters_of(rewards: Any) -> Iterator[tuple[Any, inspect.Parameter]]:
    for reward in rewards if isinstance(rewards, list) else [rewards]:
        try:
            parameters = inspect.signature(reward).parameters
        except (TypeError, ValueError):  # A model's name, or a function that is not written in Python.
            continue
        yield from ((reward, parameter) for parameter in parameters.values())


def has_same_prompts(given: Any, prepared: Any) -> bool:
    """Whether preparing has changed no row. A stream is read to find out, and a long one counts as changed."""
    is_stream = not isinstance(given, Dataset)
    if not is_stream:
        if len(given) != len(prepared) or set(given.column_names) != set(prepared.column_names):
            return False
        given, prepared = given.select_columns("prompt"), prepared.select_columns("prompt")
    pairs = zip_longest(given.with_format(None), prepared.with_format(None))
    for number, (row, ours) in enumerate(pairs):
        if row is None or ours is None or row.keys() != ours.keys() or row["prompt"] != ours["prompt"]:
            return False
        if is_stream and number >= _MOST_STREAM_ROWS:
            return False
    return True


def detect_prompts(table: pa.Table, settings: ShapeSettings) -> ExampleShape:
    names = match_layout(
        table, _LAYOUTS, settings.columns or {}, "prompt; messages; conversations; instruction; or text"
    )
    (part, column), *_ = names.items()
    context = {key: name for key, name in names.items() if key != part}
    if part in _CHATS or (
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
        if self.shape.names.keys() & _CHATS:  # An answer that ends a `prompt` is to be continued.
            answered[lengths > 0] = conversations.has_role("assistant")[conversations.offsets[1:][lengths > 0] - 1]
        prompts, spell = conversations.first(lengths - answered), self.tokenizing.spell
        stored = {"prompt": json_array([spell(prompts, row) for row in range(len(lengths))]).storage}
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
