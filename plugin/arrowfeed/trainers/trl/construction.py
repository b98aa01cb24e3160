"""What arrowfeed does around a TRL trainer's constructor, its `_prepare_dataset` and its evaluation.

The mixin and `enable()` both come here, so the three ways in behave alike.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any
from weakref import WeakValueDictionary

from datasets import Dataset, IterableDataset

from arrowfeed.chat.compat import image_token_of, takes_images, tokenizer_of
from arrowfeed.core.errors import warn
from arrowfeed.core.parallel import fork_safe
from arrowfeed.engine.entry import TOKENS
from arrowfeed.engine.load import loaded_if_paths
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import FAST, Report
from arrowfeed.engine.store import open_store
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts import compat
from arrowfeed.hosts.preparation import Adapter, warn_of_ignored
from arrowfeed.hosts.relaxed_checks import relaxed_checks
from arrowfeed.hosts.standalone import ADAPTERS, call_for
from arrowfeed.hosts.unreadable import unreadable_for_trl
from arrowfeed.io.files import are_paths
from arrowfeed.planning.sources import as_mixture
from arrowfeed.settings.options import loader_for, options_of, publish, read_setting
from arrowfeed.tokens.encoder import loading_meanwhile
from arrowfeed.trainers import stream_resume
from arrowfeed.trainers.compat import LOAD_BEST_MODEL, LOAD_CHECKPOINT, TRAIN_SAMPLER
from arrowfeed.trainers.data_record import DataRecord, with_mixed_metrics
from arrowfeed.trainers.trl import folders, renamed_weights, steps
from arrowfeed.trainers.trl.ahead import Ahead, with_prepared_datasets
from arrowfeed.trainers.trl.default_config import default_config
from arrowfeed.trainers.trl.images import collate_images, expect_prepared_images, is_vision_data, may_prepare_images
from arrowfeed.trainers.trl.leak_probe import refuse_leaky_packing
from arrowfeed.trainers.trl.reference_logps import cache_reference_logps
from arrowfeed.trainers.trl.saved_adapter import is_saved_adapter, with_loaded_adapter
from arrowfeed.training.prepare import with_defaults
from arrowfeed.training.shard_order import order_for

TRAINERS = (*ADAPTERS, "GRPOTrainer")

_MARKS_OF_PREPARED_ROWS = {"labels", "chosen_ids", "completion_ids"}
_VISION = "vision data, which TRL's collator prepares"


class _State:
    """Kept on the trainer."""

    def __init__(self) -> None:
        self.prepared: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.relaxed = ExitStack()
        self.steps: steps.Steps | None = None
        self.may_prepare_images = self.has_images = False


def trl_class(trainer_type: type) -> type:
    for base in trainer_type.__mro__:
        if base.__module__.startswith("trl.") and base.__name__ in TRAINERS:
            return base
    raise TypeError(
        f"FastPrepareMixin must come before one of TRL's {', '.join(TRAINERS)} in the list of base classes."
    )


def argument(function: Callable[..., Any], name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """None if the call does not give it."""
    return kwargs[name] if name in kwargs else _positional(function, args).get(name)


def _positional(function: Callable[..., Any], args: tuple) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, args, strict=False))


def construct(trainer: Any, constructor: Callable[..., None], args: tuple, kwargs: dict[str, Any]) -> None:
    """Run TRL's bound `__init__`."""
    with _loading_the_engine(_positional(constructor, args) | kwargs):
        _construct(trainer, constructor, args, kwargs)


def _loading_the_engine(call: dict[str, Any]) -> AbstractContextManager[None]:
    """While weights are downloaded or files are read, if the cache is new and so the engine is sure to be needed."""
    config, tokenizer = call.get("args"), tokenizer_of(call.get("processing_class"))
    has_other_work = isinstance(call.get("model"), str) or are_paths(call.get("train_dataset"))
    if not (has_other_work and _is_fast(config) and tokenizer is not None):
        return nullcontext()
    is_new = not open_store(read_setting(config, "prepare_cache_dir", None)).has_any(TOKENS)
    return loading_meanwhile(tokenizer) if is_new else nullcontext()


def _is_fast(config: Any) -> bool:
    return read_setting(config, "fast_prepare", True) and not read_setting(config, "skip_prepare_dataset", False)


def _construct(trainer: Any, constructor: Callable[..., None], args: tuple, kwargs: dict[str, Any]) -> None:
    trainer.prepare_reports, trainer._arrowfeed = {}, _State()
    stock, config = trl_class(type(trainer)), argument(constructor, "args", args, kwargs)
    positional = _positional(constructor, args)
    call, kind = positional | kwargs, _kind_of(trainer)
    if config is None and "model" in call and _is_trls_own(constructor, stock):
        call["args"] = default_config(stock, call["model"])
    call = folders.with_splits_and_settings(call, kind)
    # A subclass may make a config of its own, but only after we have read the data.
    config = call.get("args") or with_defaults(kind, {})
    formats = call.get("formatting_func") is not None
    for key, name in (("train_dataset", "train"), ("eval_dataset", "eval")):
        call |= {key: _loaded(call[key], name, kind, config, formats=formats)} if key in call else {}
    given = {key: call.get(key) for key in ("train_dataset", "eval_dataset")}
    if is_saved_adapter(call.get("model")) and kind != "reward":
        call = with_loaded_adapter(call)
    fast = _is_fast(config)
    trainer._arrowfeed.may_prepare_images = fast and may_prepare_images(trainer, kind, call)
    call = with_prepared_datasets(trainer, kind, call)
    expect_prepared_images(trainer, call, fast=fast)
    has_images = fast and kind not in ("reward", "grpo")
    has_images = has_images and is_vision_data(call.get("train_dataset"), call.get("data_collator"))
    args, kwargs = (*(call.pop(name, None) for name in positional), *args[len(positional) :]), call
    with trainer._arrowfeed.relaxed as relaxed:
        if has_images:
            warn_of_ignored(options_of(config, ADAPTERS[stock.__name__].options_type), _VISION)
        elif fast and kind == "sft":
            has_chats = trainer._arrowfeed.has_images or bool(
                getattr(trainer.prepare_reports.get("train"), "template", ())
            )
            has_chats = has_chats or folders.holds_chats(given["train_dataset"])
            relaxed.enter_context(relaxed_checks(sys.modules[stock.__module__], config, has_chats=has_chats))
        constructor(*args, **kwargs)
    folders.check(trainer, kind, given)
    collate_images(trainer)
    if "train" not in trainer.prepare_reports and compat.has_images(trainer):
        publish(trainer.prepare_reports, Report(name="train", path="host", reason=_VISION), config)
    elif "train" not in trainer.prepare_reports:
        publish(
            trainer.prepare_reports, Report(name="train", path="host", reason="the trainer skipped preparation"), config
        )
    trainer.add_callback(DataRecord(trainer))
    steps.check_balancing(trainer)
    steps.steps_of(trainer).announce(trainer.args)
    if fast and kind == "sft":
        refuse_leaky_packing(trainer)


def _is_trls_own(constructor: Callable[..., None], stock: type) -> bool:
    return constructor.__module__ == stock.__module__


def _kind_of(trainer: Any) -> str:
    return trl_class(type(trainer)).__name__.removesuffix("Trainer").lower()


def _loaded(data: Any, name: str, kind: str, config: Any, *, formats: bool) -> Any:
    """A path in place of a dataset is loaded, and so are the entries of a mixture."""
    if name != "train" and type(data) is dict:
        return {key: _loaded(part, name, kind, config, formats=formats) for key, part in data.items()}
    data = loaded_if_paths(data, loader_for(config))
    if name == "train" and isinstance(data, Dataset):
        head_of(data, "train")  # TRL answers an empty dataset with StopIteration.
    return as_mixture(data, kind, config, name, formats=formats)


def _loaded_to_evaluate(trainer: Any, data: Any, name: str) -> Any:
    kind, function = _kind_of(trainer), compat.formatting_func_of(trainer)
    data = _loaded(data, name, kind, trainer.args, formats=function is not None)
    folders.check(trainer, kind, data)
    is_left = kind == "grpo" and trainer.prepare_reports["train"].path != FAST
    reason = trainer.prepare_reports["train"].reason if is_left else None
    args = trainer.args
    if name == "test":  # A prediction belongs to one example.
        (args := copy.copy(args)).eval_packing = False
    data = Ahead(trainer, kind, args, lambda: trainer.processing_class, function, reason).prepared(data, name)
    collate_images(trainer)
    return data


def prepare_for_trainer(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Answer a call of `_prepare_dataset`. `method` is the next one in line, bound."""
    state: _State = trainer._arrowfeed
    state.relaxed.close()
    stock = trl_class(type(trainer))
    adapter_type = ADAPTERS[stock.__name__]
    call = _positional(getattr(stock, compat.PREPARE), (trainer, *args)) | kwargs
    del call["self"]
    # `evaluate` hands the members of a dict of datasets back for a second preparation.
    if id(call.get("dataset")) in state.prepared:
        return call["dataset"]
    if reason := _unknown_preparation(method, stock, call, adapter_type):
        warn(f"arrowfeed leaves the preparation to the trainer, because {reason}.")
        with fork_safe(getattr(call.get("args"), "dataset_num_proc", None)):
            prepared = method(*args, **kwargs)
        report = Report(name=str(call.get("dataset_name", "train")), path="host", reason=reason)
    else:
        with Peers.of_process_group().together():
            adapter = adapter_type(trainer, method, call)
            if state.may_prepare_images and takes_images(adapter.tokenizer):
                adapter.image_token = image_token_of(adapter.tokenizer)
            prepared, report = adapter.prepare()
        state.prepared[id(prepared)] = prepared
        precomputes = getattr(call["args"], "precompute_ref_log_probs", False)
        if precomputes and report.path == FAST and isinstance(prepared, Dataset):
            cache_reference_logps(trainer, prepared)
    publish(trainer.prepare_reports, report, call.get("args"))
    return prepared


def evaluate(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    data = args[0] if args else kwargs.pop("eval_dataset", None)
    if not (isinstance(data, str) and isinstance(trainer.eval_dataset, dict) and data in trainer.eval_dataset):
        data = _loaded_to_evaluate(trainer, data, "eval")
    return with_mixed_metrics(trainer, method(data, *args[1:], **kwargs))


def predict(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    data = _loaded_to_evaluate(trainer, args[0] if args else kwargs.pop("test_dataset"), "test")
    if isinstance(data, dict):
        raise TypeError(f"`predict` takes one dataset, but was given {list(data)}. Call it for each.")
    return method(_prepared_for_evaluation(trainer, data, "test"), *args[1:], **kwargs)


def _prepared_for_evaluation(trainer: Any, data: Any, name: str) -> Any:
    """Prepared as the constructor prepares an evaluation set, unless it is prepared already."""
    if isinstance(data, dict):
        return {key: _prepared_for_evaluation(trainer, part, key) for key, part in data.items()}
    if compat.generates(trainer):
        return data
    args, adapter = trainer.args, ADAPTERS[trl_class(type(trainer)).__name__]
    skips = compat.has_images(trainer) or read_setting(args, "skip_prepare_dataset", False)
    if (
        skips
        or not isinstance(data, Dataset | IterableDataset)
        or _MARKS_OF_PREPARED_ROWS & set(head_of(data, name).column_names)
    ):
        return data
    call = call_for(
        adapter, data, name, trainer.processing_class, args, formatting_func=compat.formatting_func_of(trainer)
    )
    if name == "test" and "packing" in call:  # A prediction belongs to one example.
        call["packing"] = False
    data = getattr(trainer, compat.PREPARE)(*call.values())
    if getattr(args, "precompute_ref_log_probs", False):
        data = getattr(trainer, compat.PRECOMPUTE)(
            data, name, args.precompute_ref_batch_size or args.per_device_eval_batch_size
        )
    return data


def train_sampler(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """GRPO repeats each prompt, in an order of its own."""
    order = None if compat.generates(trainer) else order_for(trainer, trainer.train_dataset)
    return order or method(*args, **kwargs)


def get_train_dataloader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Streams are resumed, and stored rows are balanced."""
    return stream_resume.get_train_dataloader(trainer, steps.get_train_dataloader, (trainer, method, args, kwargs), {})


def prepare_inputs(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """GRPO reads rows that were left to TRL only now."""
    try:
        return steps.prepare_inputs(trainer, method, args, kwargs)
    except KeyError as error:
        rows, report = next(iter((*args, *kwargs.values()))), trainer.prepare_reports["train"]
        if error.args != ("prompt",) or report.path == FAST or not isinstance(rows, list) or "prompt" in rows[0]:
            raise
        name = "train" if trainer.model.training else "eval"
        reason = str(report.reason) if _is_fast(trainer.args) else "fast_prepare=False"
        raise unreadable_for_trl(name, list(rows[0]), reason, error) from error


def _unknown_preparation(
    method: Callable[..., Any], stock: type, call: Mapping[str, Any], adapter: type[Adapter]
) -> str | None:
    if method.__module__ != stock.__module__:
        return f"{method.__qualname__} is not TRL's own. Put FastPrepareMixin after that class to speed it up"
    if set(call) != set(adapter.parameters):
        return "this release of TRL passes other arguments to _prepare_dataset"
    return None


HOOKS: dict[str, Callable[..., Any]] = {
    compat.PREPARE: prepare_for_trainer,
    "evaluate": evaluate,
    "predict": predict,
    **dict.fromkeys(("training_step", "prediction_step"), steps.with_folding),
    "compute_loss": steps.compute_loss,
    compat.LOG_PROBABILITIES: steps.log_probabilities,
    compat.PREPARE_INPUTS: prepare_inputs,
    LOAD_CHECKPOINT: renamed_weights.load_checkpoint,
    LOAD_BEST_MODEL: renamed_weights.load_best_model,
    TRAIN_SAMPLER: train_sampler,
    "get_batch_samples": steps.get_batch_samples,
    **stream_resume.HOOKS,
    "get_train_dataloader": get_train_dataloader,
}
"""For each method of a trainer, what runs in its place. That gets the trainer, the method itself and its arguments."""
