"""A training command's flags and YAML, for the commands that train with them and those that only prepare."""

import copy
import difflib
import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
import trl

import arrowfeed
from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.cli.encoder import EncoderArguments
from arrowfeed.cli.splits import DataArguments, check_evaluation, load_splits, was_held_out
from arrowfeed.cli.target import TargetArguments
from arrowfeed.cli.training import parse, take_flag
from arrowfeed.core.errors import warn
from arrowfeed.engine.peers import Peers
from arrowfeed.hosts.tokenizer import set_tokens_and_template
from arrowfeed.route.configs import config_type_of
from arrowfeed.route.examine import examined, with_turn_losses_for_chats
from arrowfeed.route.kinds import KINDS, Kind
from arrowfeed.route.public import prepare_without_a_trainer
from arrowfeed.route.request import DataSplit
from arrowfeed.route.resolve import resolve, split_of_data
from arrowfeed.route.saving import Prepared
from arrowfeed.rows.passes import Limits, PassLayout
from arrowfeed.settings.options import setting
from arrowfeed.settings.resolved import Settings
from arrowfeed.training.folding.prediction import predicted_share

# Settings that do not change the data, but need hardware or packages that a preparing machine may lack.
_WITHOUT_DEVICES = {
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile", "use_liger_kernel"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend")),
    "use_cpu": True,
    "model_init_kwargs": None,
    "report_to": "none",
}


@dataclass
class RewardArguments(DataArguments):
    reward_funcs: list[str] | None = setting(None, "Functions of trl.rewards by name, or your own as MODULE.FUNCTION.")
    reward_model_name_or_path: str | None = setting(None, "A reward model: a folder, or a name on the Hub.")

    def rewards(self) -> list[Any]:
        found = [self.reward_model_name_or_path] if self.reward_model_name_or_path else []
        sys.path.insert(0, str(Path.cwd()))  # As `python -m arrowfeed` has it.
        for name in self.reward_funcs or ():
            module, _, function = name.rpartition(".")
            if not all(map(str.isidentifier, name.split("."))):
                raise ValueError(f"--reward_funcs has {name!r}. Write it as MODULE.FUNCTION, as in rewards.is_correct.")
            if (reward := getattr(import_module(module or "trl.rewards"), function, None)) is None:
                raise ValueError(f"{module or 'trl.rewards'} has no function {function!r}. Correct --reward_funcs.")
            # It makes a reward function, and TRL's command gives it these lengths.
            found.append(reward(1280, 256) if name == "get_soft_overlong_punishment" else reward)
        if not found:
            raise ValueError("Say what to reward with --reward_funcs or --reward_model_name_or_path.")
        return found


@dataclass(frozen=True)
class Recipe:
    kind: Kind
    data: Any
    args: Any
    model: Any

    @property
    def trainer_type(self) -> Any:
        return getattr(arrowfeed, f"{self.kind.title}Trainer")

    def datasets(self) -> tuple[Any, Any]:
        """Return the training data, and the evaluation data if the recipe evaluates."""
        train, test = load_splits(self.data, self.kind.name, self.args)
        check_evaluation(self.data, self.args, test)
        if self.args.eval_strategy != "no" or was_held_out(self.args, train):
            return train, test
        if self.data.eval_dataset_name:
            warn("--eval_dataset_name has no effect without --eval_strategy steps or epoch.")
        return train, None

    def prepare(self, train: Any, test: Any = None, **settings: Any) -> Prepared:
        """Return what the trainer would train on, with `settings` changed in its config. It loads no weights."""
        with Peers.of_process_group().together():
            request = resolve(self.kind, train, test, Settings.of(self.args).changed(**settings))
            return prepare_without_a_trainer(request, self.for_preparing)

    @cached_property
    def tree_obstacle(self) -> str | None:
        """Why the SFT trainer would not take trees, as far as the settings and a model without weights show it."""
        from arrowfeed.trainers.trl.trees import TreeChoice  # It loads transformers' Trainer.

        if (model := self._model_without_weights) is None:
            return None
        return TreeChoice(None, {"args": self.args}, model, Settings.of(self.args)).reason_against

    def training_split(self, train: Any) -> DataSplit:
        """Return the data with the sources that a preparation finds in it, each with the loss that it gets there."""
        split = examined(split_of_data(train, self.kind, Settings.of(self.args), "train"), self.kind)
        if self.kind.name != "sft" or len(split.sources) == 1:
            return split
        set_tokens_and_template(self.for_preparing, self.args)
        return with_turn_losses_for_chats(replace(split, processing_class=self.for_preparing), self.kind)

    def predict_folding(self, prepared: Prepared) -> dict[str, Any] | None:
        """Return None where no batch is folded, or where that depends on completions."""
        args = copy.copy(self.args)
        if not self.kind.is_trls or self.kind.generates or Settings.of(args).fold_batches is False:
            return None
        is_packed = getattr(args, "packing", False) or getattr(args, "padding_free", False)
        if is_packed or prepared.report.images or prepared.report.tree_rows:
            return None
        if args.pad_to_multiple_of == "auto":  # As TRL resolves it.
            args.pad_to_multiple_of = 128 if self.model.attn_implementation in (None, "sdpa") else None
        collator = self.kind.collator(tokenizer_of(prepared.processing_class), args)
        budget = Settings.of(args).max_batch_tokens
        limits = None if budget is None else self._limits(budget)
        share = predicted_share(prepared.dataset, collator.collate, args, limits, shuffles=self.kind.name != "kto")
        planned = {} if budget is None else {"max_batch_tokens": budget}
        return {"batch_size": args.per_device_train_batch_size, **planned, "computed_token_share": share}

    def _limits(self, budget: int) -> Limits:
        from arrowfeed.trainers.trl.passes import most_padded_tokens  # It loads transformers' Trainer.
        from arrowfeed.training.folding.decoder import Decoder

        model = self._model_without_weights
        decoder = None if model is None else Decoder(model)
        return Limits(layout=PassLayout.SHARED, tokens=budget, padded_tokens=most_padded_tokens(decoder, budget))

    @cached_property
    def _model_without_weights(self) -> Any:
        """It is None if this machine cannot build the model."""
        import torch

        config = self._model_config() or transformers.LlamaConfig()
        takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader: Any = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
        try:
            with torch.device("meta"):
                return loader.from_config(config, trust_remote_code=getattr(self.args, "trust_remote_code", False))
        except (ImportError, ValueError) as error:  # A machine that only prepares need not be able to run it.
            warn(f"The model cannot be built here ({str(error).splitlines()[0]}), so it is taken for a usual one.")
            return None

    def processing_class(self, *, or_tokenizer: bool = False) -> Any:
        """What TRL would load: the processor of a model that takes images, and otherwise the tokenizer."""
        sides = dict.fromkeys(("padding_side", "truncation_side"), "left") if self.kind.generates else {}
        config = self._model_config()
        if self.data.text_only or self.kind.name == "reward" or not hasattr(config, "vision_config"):
            return self._load(transformers.AutoTokenizer, config=config, **sides)
        try:
            processor = self._load(transformers.AutoProcessor, **sides | self.data.processor_options())
            _check_spelling(self.data.processor_options(), processor)
            return processor
        except (ImportError, OSError) as error:
            problem = (
                f"The model takes images, but its processor cannot be loaded ({' '.join(str(error).split())}). "
                "To use its tokenizer alone, give the training command --text_only."
            )
            if not or_tokenizer:
                raise ValueError(problem) from error
        warn(problem)
        return self._load(transformers.AutoTokenizer, config=config, **sides)

    @cached_property
    def for_preparing(self) -> Any:
        """Loaded once for all preparations, since each makes the same changes to it."""
        return self.processing_class(or_tokenizer=True)

    def _model_config(self) -> Any:
        try:
            return self._load(transformers.AutoConfig)
        except (OSError, ValueError):  # A folder that holds only a tokenizer.
            return None

    def _load(self, loader: Any, **options: Any) -> Any:
        model, trusted = self.model, getattr(self.args, "trust_remote_code", False)
        return loader.from_pretrained(
            model.model_name_or_path, revision=model.model_revision, trust_remote_code=trusted, **options
        )


class DraftRecipe(Recipe):
    def datasets(self) -> tuple[Any, Any]:
        """A draft is evaluated at the end of any run that has an evaluation set."""
        return load_splits(self.data, "draft", self.args)

    def processing_class(self, *, or_tokenizer: bool = False) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.model.model_name_or_path, **self.model.loading)


class _MLMRecipe(Recipe):
    def processing_class(self, *, or_tokenizer: bool = False) -> Any:
        return self.model.tokenizer()


def _check_spelling(options: dict[str, Any], processor: Any) -> None:
    """A processor takes any argument, and ignores those that it does not know."""
    images = getattr(processor, "image_processor", None)
    known = [*dir(type(images)), *getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())]
    for name in options.keys() - {*known, *inspect.signature(type(processor).__init__).parameters}:
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            raise ValueError(f"processor_kwargs has {name!r}, which the processor does not know. Did you mean {close}?")


def read_recipe(argv: list[str], command: str, formats: Collection[str] = KINDS) -> Recipe:
    """A command that is not a kind of training only prepares, and `--format` says for which of the `formats`."""
    name, trains = command, command in KINDS
    if not trains:
        given, argv = take_flag(argv, "--format")
        name = given or "sft"
    if name not in formats:
        raise ValueError(f"--format is {name!r}, but must be one of {', '.join(formats)}.")
    kind = KINDS[name]
    data_type = RewardArguments if kind.takes_rewards else DataArguments
    config_type = config_type_of(kind) if trains else without_devices(config_type_of(kind))
    if name == "mlm":
        return _MLMRecipe(kind, *parse(argv, command, data_type, config_type, EncoderArguments))
    if name == "draft":
        return DraftRecipe(kind, *parse(argv, command, data_type, config_type, TargetArguments))
    recipe = Recipe(kind, *parse(argv, command, data_type, config_type, trl.ModelConfig))
    if recipe.model.model_name_or_path is None:
        raise ValueError("Say which model with --model_name_or_path: a folder, or a name on the Hub.")
    return recipe


def without_devices(config_type: Any) -> Any:
    """A subclass of the config that takes the settings of a GPU job on a machine without one."""

    def __post_init__(self: Any) -> None:
        vars(self).update({name: value for name, value in _WITHOUT_DEVICES.items() if name in vars(self)})
        config_type.__post_init__(self)

    return dataclass(type(config_type.__name__, (config_type,), {"__post_init__": __post_init__}))
