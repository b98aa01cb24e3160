"""Every use of a private name of TRL, and where releases of transformers prepare data differently.

tests/test_compat.py fails when one of the names goes.
"""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any

from packaging.version import Version

from arrowfeed.core.compat import replaced
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.tokenizing import Rules


def _before(release: tuple[int, ...], package: str) -> bool:
    """A development version counts as the release that it leads to."""
    return Version(version(package)).release < release


RULES = Rules(masks_by_end_characters=_before((5, 24), "transformers"))
MASKS_BESIDE_IMAGES = not _before((5, 18), "transformers")
"""Whether the vision collator is known to take `assistant_only_loss`."""
SMOOTHS_OVER_THE_STEP = not _before((5, 15), "transformers")
"""Whether label smoothing divides by the trained tokens of the whole optimizer step."""

PREPARE = "_prepare_dataset"
PRECOMPUTE = "_precompute_ref_logps"
LOG_PROBABILITIES = "_get_per_token_logps_and_entropies"
TOKENIZE_PROMPTS = "_tokenize_prompts"
PREPARE_INPUTS = "_prepare_inputs"


def stock_method(trainer: str, name: str, tokenizer: Any, attributes: Mapping[str, Any]) -> Any:
    """Return a method of one of TRL's trainers, bound to a stand-in that has only these attributes."""
    import trl

    return getattr(getattr(trl, trainer), name).__get__(SimpleNamespace(_tokenizer=tokenizer, **attributes))


def for_tokenizing_prompts(processing_class: Any, is_processor: bool) -> dict[str, Any]:
    """Return the attributes of a trainer that generates without tools."""
    unset = dict.fromkeys(("environment_factories", "tools", "chat_template"))
    model = SimpleNamespace(config=SimpleNamespace(model_type=None))
    return unset | {
        "processing_class": processing_class,
        "_is_vlm": is_processor,
        "chat_template_kwargs": {},
        "model": model,
    }


def signature_of_prepare(trainer: str) -> inspect.Signature:
    """Return that of `_prepare_dataset` without `self`. Another library's replacement may take just `*args`."""
    is_sft = trainer == "SFTTrainer"
    names = ("dataset", "processing_class", "args", *(("packing", "formatting_func") if is_sft else ()), "dataset_name")
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def call_of_prepare(
    signature: inspect.Signature, dataset: Any, processing_class: Any, settings: Settings, name: str
) -> dict[str, Any]:
    """Return the arguments of a `_prepare_dataset` that has this signature, by name and in order."""
    known = {"dataset": dataset, "processing_class": processing_class, "args": settings.config, "dataset_name": name}
    known |= {"packing": settings.packs(name), "formatting_func": settings.formatting_func}
    return {parameter: known[parameter] for parameter in signature.parameters}


@contextmanager
def alone(module: ModuleType, *, quiet: bool = False) -> Iterator[None]:
    """The trainer of this module then waits for no other rank, and starts no process group."""
    from accelerate import PartialState

    with ExitStack() as changes:
        if quiet:
            changes.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
        changes.enter_context(replaced(PartialState, "wait_for_everyone", lambda self: None))  # Any other barrier.
        changes.enter_context(replaced(module, "global_then_local_main_first", nullcontext))
        changes.enter_context(replaced(module, "logger", logging.getLogger(module.__name__)))
        yield


def loss_method_of(trainer_type: type) -> str:
    """Return the name of the innermost method in which one of TRL's trainers computes its loss."""
    return "_compute_loss" if hasattr(trainer_type, "_compute_loss") else "compute_loss"


def uses_vision_collator(trainer: Any) -> bool:
    """Return whether TRL's collator prepares the data, as it does for rows with a column of images."""
    return getattr(trainer, "_is_vision_dataset", False)


def columns_for_collator(trainer: Any) -> list[str]:
    """Return the columns that the trainer does not hide from its collator."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)


def keeping_columns(trainer: Any, names: Sequence[str]) -> AbstractContextManager[None]:
    """A loader that is made inside the block also gives these columns to its collator."""
    return replaced(trainer, "_signature_columns", list(dict.fromkeys([*columns_for_collator(trainer), *names])))


def keep_columns(trainer: Any, names: Sequence[str]) -> None:
    """For its collator, from which the trainer hides the columns that it does not know."""
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns += [name for name in names if name not in trainer._signature_columns]


@contextmanager
def counting_tokens_once(trainer: Any, positions: Any) -> Iterator[None]:
    """TRL counts the tokens of a packed batch by its positions, of which M-RoPE has four for each."""
    before = getattr(trainer, "_total_train_tokens", None)
    yield
    if before is not None and getattr(positions, "ndim", 0) == 3 and trainer.model.training:
        tokens = trainer.accelerator.gather_for_metrics(positions.new_tensor(positions[0].numel())).sum().item()
        trainer._total_train_tokens = before + tokens // trainer._tp_size
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]


def generates(trainer: Any) -> bool:
    return hasattr(trainer, TOKENIZE_PROMPTS)


def ends_its_generation(trainer: Any) -> bool:
    """Return whether the micro-batch that a trainer has just drawn is the last of those that were generated with it."""
    count = getattr(trainer.args, "steps_per_generation", trainer.args.gradient_accumulation_steps)
    return (trainer._step + 1) % count == 0


def is_a(trainer: Any, name: str) -> bool:
    """Return whether it derives from TRL's trainer of that name. A config cannot tell: users add fields to theirs."""
    return any(base.__name__ == name and base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def add_metric(trainer: Any, mode: str, name: str, value: float) -> None:
    """TRL logs the mean of the values since its last log."""
    trainer._metrics[mode][name].append(value)


def metrics_of(trainer: Any, mode: str) -> dict[str, list[float]]:
    """Return the values of each metric since the last log. A name that is missing gives a new list."""
    return trainer._metrics[mode]


@contextmanager
def keeping_metrics(trainer: Any) -> Iterator[None]:
    """Forget what training adds to the metrics and to the count of tokens inside the block."""
    metrics, tokens = trainer._metrics["train"], getattr(trainer, "_total_train_tokens", None)
    before = {name: list(values) for name, values in metrics.items()}
    yield
    metrics.clear()
    metrics.update(before)
    if tokens is not None:
        trainer._total_train_tokens = tokens
