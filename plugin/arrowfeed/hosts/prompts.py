"""The host of the trainers that generate: GRPO, RLOO and distillation. They tokenize each prompt when it is drawn."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from arrowfeed.chat.compat import is_processor, tokenizer_of
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.chain import prepare_sample
from arrowfeed.engine.job import Run
from arrowfeed.hosts import compat
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.sample_check import Mismatch, NothingToCompare, calling_trl, outcome_of, sample_of
from arrowfeed.hosts.trl import unreadable_as_arrow
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.features import ExactJson, exact_features
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.schema.columns.first_rows import first_roles
from arrowfeed.schema.content import is_bookkeeping
from arrowfeed.schema.shapes import ShapeSettings, detected
from arrowfeed.tasks.prompts import CHAT_PARTS, PROMPT_PARTS, PromptJob, detect_prompts
from arrowfeed.tasks.tokenizing import Tokenizing

_ANSWERS = ("answer", "solution", "ground_truth", "completion", "output")
_GIVEN_BY_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class PromptHost(Host):
    """Its rows have a `prompt`, the `prompt_ids` and the user's other columns."""

    kind = "grpo"

    def check_folder(self, *, is_mixed: bool) -> None:
        """A folder keeps its prompts, which are read again, so any tokenizer may use it."""

    def obstacle(self) -> str | None:
        return unreadable_as_arrow(self.dataset) if self.settings.fast_prepare else "fast_prepare=False"

    def part(self) -> SourceJob:
        job, inputs = self._job(), self.dataset
        if isinstance(inputs, Dataset):
            inputs = DatasetRows(inputs, [name for name in inputs.column_names if name in (*job.inputs, *job.answers)])
        return SourceJob(source=self.source, job=job, run=self.settings.run(self.name), inputs=inputs, head=self.head)

    def _job(self) -> PromptJob:
        head, mapping = self.head, self.settings.columns or {}
        reading = ShapeSettings(
            columns={part: column for part, column in mapping.items() if part in PROMPT_PARTS},
            is_evaluation=self.name != "train",
            as_chat=self.settings.as_chat,
            has_chat_template=bool(self.processing_class.chat_template),
        )
        shape = detected(head, reading, detect_prompts, [("prompt",), ("messages",)])
        chats = [shape.names[part] for part in CHAT_PARTS if part in shape.names]
        ends_with_an_answer = any(first_roles(head, column)[-1:] == ["assistant"] for column in chats)
        adds_answer = ends_with_an_answer and "answer" not in head.column_names
        copies = {key: column for key, column in mapping.items() if key not in (*PROMPT_PARTS, "completion")}
        for column in copies.values():
            if column not in head.column_names and not (adds_answer and column == "answer"):
                raise DataError(
                    f"dataset_columns names {column!r}, but the {self.name} dataset has {head.column_names}. "
                    "Correct it."
                )
        named = (*_ANSWERS, *mapping.values())
        answers = tuple(name for name in head.column_names if name in named and name not in shape.inputs)
        others = [name for name in head.column_names if name not in (*shape.columns, *answers)]
        rewarded = tuple(name for name in others if name in self.settings.task_columns or not is_bookkeeping(name))
        return PromptJob(shape, Tokenizing(self.processing_class, shape), adds_answer, copies, answers, rewarded)

    def check(self, part: SourceJob) -> str:
        sample = sample_of(part, with_other_columns=True)
        return outcome_of(lambda: self._compare(sample, part.job, part.run), self.name)

    def _compare(self, sample: pa.Table, job: Any, run: Run) -> str:
        """TRL trains on the prompts, so they must be exact. arrowfeed's own ids only serve the counts."""
        ours, report, usable = prepare_sample(sample, job, run)
        if not ours:
            raise NothingToCompare("every sampled row is bad")
        theirs = self._ids_by_trl(ours)
        job.shape.read(good := sample.filter(usable), reading := Notes())
        is_repaired = report.repaired or reading.counts["repaired"]
        is_as_given = job.shape.native and job.shape.columns == ("prompt",) and not is_repaired
        if is_as_given and self._ids_by_trl(rows_from_table(good)) != theirs:
            raise Mismatch("the prompts differ")
        if theirs != [row["prompt_ids"] for row in ours] and "prompt_ids" not in sample.column_names:
            return f"TRL gives other ids for a sample of {len(ours)}, so the counts of tokens are approximate"
        return f"same ids as TRL on a sample of {len(ours)}"

    def _ids_by_trl(self, rows: list[dict[str, Any]]) -> list[list[int]]:
        attributes = compat.for_tokenizing_prompts(self.processing_class, is_processor(self.processing_class))
        tokenizer = tokenizer_of(self.processing_class)
        tokenize = compat.stock_method("GRPOTrainer", compat.TOKENIZE_PROMPTS, tokenizer, attributes)
        with calling_trl():
            return [list(tokenize([row["prompt"]])[0][0]) for row in rows]

    def finish(self, outcome: Outcome, plan: SplitPlan) -> Outcome:
        dataset = outcome.dataset
        if isinstance(dataset, Dataset):
            dataset.info.features = exact_features(dataset.features)
        elif plan.takes_one_source_whole and self.dataset.features is not None:
            dataset = dataset.cast(_stream_features(self.dataset.features, plan.parts[0].job))
        return replace(outcome, dataset=dataset)


def _stream_features(given: Features, job: Any) -> Features:
    """The user's columns keep their features, which a `map` alone would lose."""
    features = Features({**given, "prompt": ExactJson() if job.shape.kind == "chat" else Value("string")})
    if job.adds_answer:
        features["answer"] = Value("string")
    features.update({key: features[column] for key, column in job.copies.items()})
    features.setdefault("prompt_ids", List(Value("int32")))
    return features


def reward_parameters(rewards: Any) -> Iterator[tuple[Any, inspect.Parameter]]:
    for reward in rewards if isinstance(rewards, list) else [rewards]:
        try:
            parameters = inspect.signature(reward).parameters
        except (TypeError, ValueError):  # A model's name, or a function that is not written in Python.
            continue
        yield from ((reward, parameter) for parameter in parameters.values())


def check_reward_arguments(rewards: Any, columns: list[str]) -> None:
    """TRL would find a missing one only after it has generated."""
    for reward, parameter in reward_parameters(rewards):
        is_required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if inspect.isfunction(reward) and is_required and (name := parameter.name) not in (*columns, *_GIVEN_BY_TRL):
            raise DataError(
                f"The reward function {reward.__name__} takes {name!r}, but the data's columns are {columns}. "
                f"Name the one to give it in dataset_columns, as in {name}=COLUMN."
            )
