"""The settings of draft training, and of the data that it shares with `arrowfeed prepare --format specforge`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset
from transformers import TrainingArguments

from arrowfeed.chat.compat import parsing_as_json
from arrowfeed.core.errors import DataError
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import Report, review_outcome
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.prepared import check_prepared, taken_as_prepared
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.planning.prepare import Mixing
from arrowfeed.planning.sources import MixedSource, Mixture, unwrapped
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, detect_shape
from arrowfeed.settings.options import (
    AS_CHAT,
    PrepareOptions,
    check_at_least,
    column_mapping,
    options_of,
    run_for,
    setting,
    without_split_flag,
)
from arrowfeed.settings.written import RemembersWritten
from arrowfeed.tasks.draft.job import DraftJob, DraftSettings, unnested
from arrowfeed.training.eagle3.vocabulary import STREAM_ROWS


@dataclass
class DraftDataOptions(PrepareOptions):
    chat_template: str | None = setting(None, "A name in SpecForge's registry. By default, the tokenizer's own.")
    max_length: int = setting(2048, "Longer examples are cut to this many tokens.")
    is_preformatted: bool = setting(False, "The column `text` holds conversations that are already rendered.")
    train_only_last_turn: bool = setting(False, "Train on the last answer of each conversation alone.")
    dataset_columns: dict[str, str] | str | None = setting(
        None, "Your column for each part of an example, as in prompt=question,completion=answer."
    )
    draft_vocab_size: int = setting(32_000, "How many of the target's tokens the draft can propose, at most.")
    as_chat: bool = setting(False, AS_CHAT)
    build_dataset_num_proc: int | None = setting(None, "Accepted for SpecForge's sake. Nothing forks, whatever it is.")

    def __post_init__(self) -> None:
        self.dataset_columns = column_mapping(self.dataset_columns)
        check_at_least(self, max_length=2, draft_vocab_size=1)
        super().__post_init__()

    def part(self, source: MixedSource, tokenizer: Any, run: Run, *, packing: bool) -> SourceJob:
        dataset = source.dataset
        if not isinstance(dataset, Dataset | IterableDataset):
            raise DataError(
                f"The {run.name} dataset is a {type(dataset).__name__}, but must be a Dataset or an IterableDataset. "
                "Give one split."
            )
        head = head_of(dataset, run.name)
        if "seq_lengths" in head.column_names:
            raise DataError(f"The {run.name} dataset is already packed. Give its examples one to a row.")
        reading = ShapeSettings(
            columns=column_mapping(self.dataset_columns),
            is_evaluation=run.name != "train",
            as_chat=self.as_chat,
            has_chat_template=bool(tokenizer.chat_template),
        )
        settings = DraftSettings(
            chat_template=self.chat_template,
            max_length=self.max_length,
            is_preformatted=self.is_preformatted,
            train_only_last_turn=self.train_only_last_turn,
            minimum_valid_tokens=1,
            packing=packing,
        )
        detect = partial(_shape_of, reading)
        job = _ReviewedJob(tokenizer, detect(head), settings)
        if isinstance(dataset, Dataset):
            return SourceJob(source=source, job=job, run=run, inputs=job.rows_of(dataset), head=unnested(head))
        job.take_variables(head.column_names)
        return SourceJob(source=source, job=job, run=run, inputs=dataset, head=head, detect=detect)


def _shape_of(reading: ShapeSettings, head: pa.Table) -> ExampleShape:
    return detect_shape(unnested(head), reading)


class _ReviewedJob(DraftJob):
    def review(self, report: Report) -> None:
        super().review(report)
        review_outcome(report, self._settings.max_length, "Raise `max_length` to train on them")


@parsing_as_json("model_init_kwargs")
@without_split_flag
@dataclass
class DraftConfig(DraftDataOptions, RemembersWritten, TrainingArguments):
    """`TrainingArguments` with SpecForge's defaults for EAGLE-3, and the settings of the draft and its data."""

    learning_rate: float = setting(1e-4, "The peak learning rate.")
    lr_scheduler_type: str = setting("cosine", "How the learning rate falls.")
    warmup_steps: float = setting(0.015, "Steps of warm-up, or below 1 their share of all steps.")
    max_grad_norm: float = setting(0.5, "Gradients are clipped to this norm.")
    per_device_train_batch_size: int = setting(1, "Rows in each device's batch.")
    logging_steps: float = setting(10, "Steps between logs, or below 1 their share of all steps.")
    ddp_find_unused_parameters: bool | None = setting(False, "Every weight of a draft is always used.")
    ddp_broadcast_buffers: bool | None = setting(False, "A draft's buffers never change.")

    model_init_kwargs: dict[str, Any] | str | None = setting(None, "For `from_pretrained`, if the target is a name.")
    draft_path: str | None = setting(None, "The folder of a saved draft, to go on training or to evaluate.")
    target_layers: list[int] | None = setting(None, "The three layers whose inputs the draft reads.")
    shard_target: bool = setting(False, "Spread the target's layers over the processes, with FSDP2.")
    vocab_mapping_path: str | None = setting(None, "A file that gives the draft's vocabulary, in place of counting.")
    draft_vocab_rows: int | None = setting(
        None, f"Count the vocabulary on this many first rows. By default on all, and on {STREAM_ROWS:,} of a stream."
    )
    packing: bool = setting(True, "Pack whole training examples into rows of max_length, by best fit.")
    ttt_length: int = setting(7, "Steps of the training-time test: how many tokens ahead the draft is trained.")
    ttt_decay: float = setting(0.8, "Each step's loss weighs this much of the one before.")
    eval_prompts: int = setting(8, "Evaluation rows whose prompts are decoded, to measure accepted length.")
    eval_new_tokens: int = setting(64, "Tokens decoded for each of those prompts, at most.")
    speculative_steps: int = setting(3, "Tokens the draft proposes in each round of that decoding.")

    def __post_init__(self) -> None:
        check_at_least(self, ttt_length=1, ttt_decay=0, eval_prompts=0, eval_new_tokens=2, speculative_steps=1)
        if self.draft_vocab_rows is not None:
            check_at_least(self, draft_vocab_rows=1)
        if self.fsdp or self.deepspeed:
            raise ValueError(UNSHARDED)
        super().__post_init__()
        for name in ("gradient_checkpointing", "neftune_noise_alpha", "label_smoothing_factor"):
            if getattr(self, name):
                raise ValueError(f"`{name}` is not offered for a draft. Leave it out.")

    @property
    def step_weights(self) -> list[float]:
        return [self.ttt_decay**step for step in range(self.ttt_length)]


def prepare_split(data: Any, tokenizer: Any, args: Any, name: str) -> tuple[Any, Report]:
    """Rows of `input_ids` and `loss_mask`, from data of any supervised shape. Only training rows are packed."""
    data, args = unwrapped(data, args, name)
    packing = getattr(args, "packing", False) and name == "train"
    check_prepared(data, tokenizer, args, "draft")
    if record_of(data).get("kind") == "draft":
        return taken_as_prepared(data, args, name)

    def open_part(source: MixedSource, args: Any) -> SourceJob:
        if isinstance(data, Mixture):
            check_prepared(source.dataset, tokenizer, args, "draft", source_settings=source.settings)
        return options_of(args, DraftDataOptions).part(source, tokenizer, run_for(args, name), packing=packing)

    if isinstance(data, Mixture):
        return Mixing(data, open_part, args, name).prepare()
    part = open_part(MixedSource(alias=name, dataset=data), args)
    outcome = (run_streamed if isinstance(data, IterableDataset) else run_stored)(SplitPlan(parts=[part], run=part.run))
    return outcome.dataset, outcome.report


UNSHARDED = (
    "A draft is small, and is not sharded. Leave out FSDP and DeepSpeed, and launch it as plain multi-GPU. "
    "To shard its target, set shard_target."
)
