"""The settings of draft training, and of the data that it shares with `arrowfeed prepare --format specforge`."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from arrowfeed.chat.compat import parsing_as_json
from arrowfeed.settings.options import (
    AS_CHAT,
    PrepareOptions,
    check_at_least,
    column_mapping,
    setting,
    without_split_flag,
)
from arrowfeed.settings.written import RemembersWritten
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


UNSHARDED = (
    "A draft is small, and is not sharded. Leave out FSDP and DeepSpeed, and launch it as plain multi-GPU. "
    "To shard its target, set shard_target."
)
