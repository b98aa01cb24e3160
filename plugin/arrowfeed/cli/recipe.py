"""A training command's flags and YAML, for the commands that train with them and those that only prepare."""

import copy
import difflib
import inspect
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
import trl

import arrowfeed
from arrowfeed.cli.splits import DataArguments
from arrowfeed.cli.training import check_evaluation, holds_out, load_splits, parse, take_flag
from arrowfeed.core.errors import warn
from arrowfeed.engine.peers import Peers
from arrowfeed.hosts import standalone
from arrowfeed.planning.sources import Mixture
from arrowfeed.settings.options import read_setting, setting
from arrowfeed.settings.written import settings_of
from arrowfeed.training.folding.prediction import predicted_share

if TYPE_CHECKING:
    from arrowfeed.training.prepare import Prepared

NAMES = standalone.NAMES | {"grpo": "GRPO"}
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
    kind: str
    data: Any
    args: Any
    model: trl.ModelConfig

    @property
    def trainer_type(self) -> Any:
        return getattr(arrowfeed, f"{NAMES[self.kind]}Trainer")

    def datasets(self) -> tuple[Any, Any]:
        """The training data, and the evaluation data if the recipe evaluates."""
        train, test = load_splits(self.data, self.kind, self.args)
        check_evaluation(self.data, self.args, test)
        is_held_out = holds_out(self.args, train) and not isinstance(train, Mixture)  # By `prepare`, into its folder.
        if self.args.eval_strategy != "no" or is_held_out:
            return train, test
        if self.data.eval_dataset_name:
            warn("--eval_dataset_name has no effect without --eval_strategy steps or epoch.")
        return train, None

    def prepare(self, train: Any, test: Any = None, **settings: Any) -> "Prepared":
        """What the trainer would train on, with `settings` changed in its config. Loads no weights."""
        from arrowfeed.training.prepare import prepare_dataset  # Not before the flags have been checked.

        own = settings_of(self.args)
        if own.get("dataset_kwargs"):  # Its keys would override the settings.
            own["dataset_kwargs"] = {
                name: value for name, value in own["dataset_kwargs"].items() if name not in settings
            }
        own |= {name: value for name, value in settings.items() if name in own}
        with Peers.of_process_group().together():
            return prepare_dataset(train, self._for_preparing, self.kind, eval_dataset=test, **own)

    def predict_folding(self, prepared: "Prepared") -> dict[str, Any] | None:
        """None where no batch is folded, or where that depends on completions."""
        args, size = copy.copy(self.args), self.args.per_device_train_batch_size
        is_packed = getattr(args, "packing", False) or getattr(args, "padding_free", False)
        has_dropout = self.kind == "sft" and self.model.use_peft and self.model.lora_dropout > 0
        if self.kind == "grpo" or is_packed or has_dropout or read_setting(args, "fold_batches", "auto") is False:
            return None
        if prepared.report.images:
            return None
        if args.pad_to_multiple_of == "auto":  # As TRL resolves it.
            args.pad_to_multiple_of = 128 if self.model.attn_implementation in (None, "sdpa") else None
        return {"batch_size": size, "computed_token_share": predicted_share(prepared.dataset, self.kind, args)}

    def processing_class(self, *, or_tokenizer: bool = False) -> Any:
        """What TRL would load: the processor of a model that takes images, and otherwise the tokenizer."""
        sides = dict.fromkeys(("padding_side", "truncation_side"), "left") if self.kind == "grpo" else {}
        config = self._model_config()
        if self.data.text_only or self.kind == "reward" or not hasattr(config, "vision_config"):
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
    def _for_preparing(self) -> Any:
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


def _check_spelling(options: dict[str, Any], processor: Any) -> None:
    """A processor takes any argument, and ignores those that it does not know."""
    images = getattr(processor, "image_processor", None)
    known = [*dir(type(images)), *getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())]
    for name in options.keys() - {*known, *inspect.signature(type(processor).__init__).parameters}:
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            raise ValueError(f"processor_kwargs has {name!r}, which the processor does not know. Did you mean {close}?")


def read_recipe(argv: list[str], command: str, kind: str | None = None) -> Recipe:
    """Without `kind`, the command only prepares, and `--format` says for which trainer."""
    trains = kind is not None
    if kind is None:
        given, argv = take_flag(argv, "--format")
        kind = given or "sft"
    if kind not in NAMES:
        raise ValueError(f"--format is {kind!r}, but must be one of {', '.join(NAMES)}.")
    config_type = getattr(arrowfeed, f"{NAMES[kind]}Config")
    types = (
        RewardArguments if kind == "grpo" else DataArguments,
        config_type if trains else without_devices(config_type),
        trl.ModelConfig,
    )
    recipe = Recipe(kind, *parse(argv, command, *types))
    if recipe.model.model_name_or_path is None:
        raise ValueError("Say which model with --model_name_or_path: a folder, or a name on the Hub.")
    return recipe


def without_devices(config_type: Any) -> Any:
    """A subclass of the config that takes the settings of a GPU job on a machine without one."""

    def __post_init__(self: Any) -> None:
        vars(self).update({name: value for name, value in _WITHOUT_DEVICES.items() if name in vars(self)})
        config_type.__post_init__(self)

    return dataclass(type(config_type.__name__, (config_type,), {"__post_init__": __post_init__}))
