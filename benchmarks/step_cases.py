"""The cases of the benchmark of steps. Each starts with two cheap steps, in which arrowfeed checks itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

import arrowfeed
from arrowfeed.core.notes import Notes
from arrowfeed.rows.balancing import deal
from arrowfeed.rows.passes import Limits, PassLayout, Planner
from arrowfeed.schema.clean_rows import clean_preferences
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings
from arrowfeed.training.examples import RememberingCollator
from arrowfeed.training.folding.cost import LayerSizes
from benchmarks.made_up import EXAMPLES, Lengths, Row, made_up_rows, own_tokenizer
from benchmarks.random_models import QWEN3_06B, QWEN35_08B, Architecture, trained_tokenizer
from benchmarks.sides import CHECKED_STEPS, Workload

BATCH, MAX_LENGTH, GROUP = 4, 1024, 8
_MODEL = QWEN3_06B.with_layers(2)
_OPENING = Lengths(system=48, prompt=(4, 16), answer=(4, 32))


@dataclass(frozen=True, kw_only=True)
class Files:
    preferences: str = str(EXAMPLES / "preferences.jsonl")
    labelled: str = str(EXAMPLES / "kto.jsonl")
    chats: str = str(EXAMPLES / "chat.jsonl")


@dataclass(frozen=True)
class StepCase:
    name: str
    conditions: str
    workload: Workload
    is_timed: bool = True


@dataclass(frozen=True)
class Maker:
    """Makes the cases from the user's files."""

    files: Files
    steps: int | None = None
    is_tiny: bool = False

    def preferences(self, name: str, kind: str, model: Architecture, steps: int) -> StepCase:
        file, steps = self.files.labelled if kind == "KTO" else self.files.preferences, self.steps or steps
        tokenizer = tokenizer_for(file, self._sized(model))
        table = arrowfeed.load_data(file).data.table
        rows = clean_preferences(detect_preferences(table, ShapeSettings(), kind.lower()).read(table, Notes()))
        # TRL would drop the others, and the steps would then start elsewhere.
        rows = [row for row in rows if _longest(row, tokenizer, whole=kind == "Reward") < MAX_LENGTH]
        opening = made_up_rows(kind, tokenizer, _OPENING, CHECKED_STEPS * BATCH)
        if "prompt" not in rows[0]:
            opening = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in opening]
        settings = {"per_device_train_batch_size": BATCH, "max_length": MAX_LENGTH}
        workload = self._workload(kind, model, tokenizer, opening + _drawn(rows, steps * BATCH), steps, settings)
        return _case(name, workload, f"`{Path(file).name}`, batches of {BATCH}, `max_length={MAX_LENGTH}`")

    def sft_with_lora(self) -> StepCase:
        workload, data = self._chats(QWEN3_06B.with_layers(1), BATCH, 1, self.steps or 1)
        conditions = f"{data}, batches of {BATCH}, the adapter and dropout of `--use_peft`"
        return _case("SFT with LoRA", replace(workload, lora={}), conditions)

    def sft_with_a_budget(self) -> StepCase:
        """Only tokens are counted, so the model is as small as it can be."""
        vocabulary = {"vocab_size": _MODEL.sizes["vocab_size"]}
        model = QWEN3_06B.tiny().resized(num_hidden_layers=1, num_attention_heads=1, **vocabulary)
        workload, data = replace(self, is_tiny=False)._chats(model, 1, 32, self.steps or 2)
        workload = replace(workload, our_settings={"max_batch_tokens": 32_768})
        conditions = f"{data}, batches of 1, accumulation of 32, `max_batch_tokens=32768`"
        return replace(_case("SFT, planned steps", workload, conditions), is_timed=False)

    def _chats(self, model: Architecture, batch: int, accumulation: int, steps: int) -> tuple[Workload, str]:
        """Stock TRL cannot read every shape of a chat, so both sides get the same rows of tokens."""
        tokenizer = tokenizer_for(self.files.chats, self._sized(model))

        def tokenized(data: Any) -> list[Row]:
            settings = {"assistant_only_loss": True, "max_length": None, "print_report": False}
            prepared = arrowfeed.prepare_dataset(data, tokenizer, **settings).dataset
            return prepared.select_columns(["input_ids", "labels"]).to_list()

        in_a_step = batch * accumulation
        opening = tokenized(Dataset.from_list(made_up_rows("chat", tokenizer, _OPENING, CHECKED_STEPS * in_a_step)))
        rows = _drawn(tokenized(self.files.chats), steps * in_a_step)
        settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        workload = self._workload("SFT", model, tokenizer, opening + rows, steps, settings | {"max_length": None})
        name, length = Path(self.files.chats).name, np.mean([len(row["input_ids"]) for row in rows])
        return workload, f"`{name}`, whole chats of {length:,.0f} tokens on average, loss on the answers"

    def grpo(self, name: str, lengths: Lengths, *, groups: int, half_have_equal_rewards: bool, steps: int) -> StepCase:
        tokenizer, steps = own_tokenizer(), self.steps or steps
        rows = made_up_rows("GRPO", tokenizer, _OPENING, CHECKED_STEPS * groups)
        rows += made_up_rows("GRPO", tokenizer, lengths, steps * groups)
        settings = {"num_generations": GROUP, "per_device_train_batch_size": BATCH}
        settings |= {"gradient_accumulation_steps": groups * GROUP // BATCH}
        workload = replace(
            self._workload("GRPO", _MODEL, tokenizer, rows, steps, settings),
            completions=[_OPENING.answer] * CHECKED_STEPS + [lengths.answer] * steps,
            half_have_equal_rewards=half_have_equal_rewards,
        )
        rewards = "half the groups have equal rewards" if half_have_equal_rewards else "no group has equal rewards"
        return _case(name, workload, f"{lengths}, {groups} x {GROUP} completions in batches of {BATCH}, {rewards}")

    def nothing_to_share(self) -> StepCase:
        tokenizer, steps = own_tokenizer(), self.steps or 16
        lengths = Lengths(prompt=(128, 128), answer=(128, 128))
        rows = made_up_rows("text", tokenizer, lengths, (CHECKED_STEPS + steps) * BATCH)
        workload = self._workload("SFT", _MODEL, tokenizer, rows, steps, {"per_device_train_batch_size": BATCH})
        return _case("SFT, nothing to share", workload, f"texts of 256 tokens each, batches of {BATCH}")

    def _sized(self, model: Architecture) -> Architecture:
        return model.tiny() if self.is_tiny else model

    def _workload(
        self, kind: str, model: Architecture, tokenizer: Any, rows: list[Row], steps: int, settings: dict[str, Any]
    ) -> Workload:
        model, steps = self._sized(model), CHECKED_STEPS + steps
        return Workload(kind=kind, model=model, tokenizer=tokenizer, rows=rows, steps=steps, settings=settings)


def _case(name: str, workload: Workload, conditions: str) -> StepCase:
    steps = workload.steps - CHECKED_STEPS
    return StepCase(name, f"{workload.model.name}; {conditions}; {steps} step{'s' * (steps > 1)}", workload)


def _drawn(rows: list[Row], count: int) -> list[Row]:
    """Draw rows as a shuffled run would, over several epochs if there are few."""
    return [rows[row] for row in np.resize(np.random.default_rng(0).permutation(len(rows)), count)]


def _longest(row: Row, tokenizer: Any, *, whole: bool) -> int:
    """Return the tokens of the row's prompt, or with `whole` those of its prompt and longer answer."""
    prompt = row.get("prompt", [])
    parts = [prompt + row["chosen"], prompt + row["rejected"]] if whole else [prompt]
    if isinstance(prompt, list):
        parts = [tokenizer.apply_chat_template(part, tokenize=False, add_generation_prompt=True) for part in parts]
    return max(len(tokenizer.encode(part)) for part in parts)


def tokenizer_for(file: str, model: Architecture) -> Any:
    """A vocabulary that was trained on the file makes up for much of its small size."""
    return trained_tokenizer(_texts_in(arrowfeed.load_data(file).to_list()), model.sizes["vocab_size"])


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)


def slowest_ranks(files: Files) -> Iterator[list[Any]]:
    """Yield the slowest rank's estimated work over the mean, averaged over 200 steps of random examples."""
    sizes = LayerSizes.of(QWEN3_06B.config())
    limits = Limits(layout=PassLayout.SHARED, break_even=sizes.weights / sizes.query_width)
    for kind, file in (("dpo", files.preferences), ("kto", files.labelled)):
        settings = {"loss_type": "apo_zero_unpaired"} if kind == "kto" else {}
        tokenizer = tokenizer_for(file, QWEN3_06B)
        rows = arrowfeed.prepare_dataset(file, tokenizer, kind, max_length=MAX_LENGTH, print_report=False, **settings)
        collate = RememberingCollator(rows.collator.collate)
        work = Planner([collate([row]).drawn[0].example for row in rows.dataset], limits).work
        for ranks in (8, 64):
            steps = np.random.default_rng(0).choice(work, (200, ranks * BATCH))
            as_drawn = steps.reshape(-1, ranks, BATCH).sum(2)
            balanced = np.array([step[deal(step, ranks)].sum(1) for step in steps])
            slowest = [(each.max(1) / each.mean(1)).mean() for each in (as_drawn, balanced)]
            yield [kind.upper(), ranks, *(f"{ratio:.3f}" for ratio in slowest)]


CASES: dict[str, Callable[[Maker], StepCase]] = {
    "reward": partial(Maker.preferences, name="Reward", kind="Reward", model=_MODEL, steps=2),
    "dpo": partial(Maker.preferences, name="DPO", kind="DPO", model=_MODEL, steps=4),
    "kto": partial(Maker.preferences, name="KTO", kind="KTO", model=_MODEL, steps=2),
    "hybrid": partial(Maker.preferences, name="DPO, hybrid", kind="DPO", model=QWEN35_08B.with_layers(4), steps=2),
    "sft": Maker.sft_with_lora,
    "grpo-prompts": partial(
        Maker.grpo,
        name="GRPO, long prompts",
        lengths=Lengths(prompt=(768, 768), answer=(16, 128)),
        groups=1,
        half_have_equal_rewards=False,
        steps=1,
    ),
    "grpo-completions": partial(
        Maker.grpo,
        name="GRPO, long completions",
        lengths=Lengths(prompt=(32, 96), answer=(256, 1024)),
        groups=2,
        half_have_equal_rewards=True,
        steps=1,
    ),
    "nothing": Maker.nothing_to_share,
    "budget": Maker.sft_with_a_budget,
}
