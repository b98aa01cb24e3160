"""What arrowfeed does around a TRL trainer's constructor and its `_prepare_dataset`.

The mixin and `enable()` both come here, so the three ways in behave alike.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

from datasets import Dataset

from arrowfeed.core.parallel import fork_safe
from arrowfeed.engine.load import loaded_if_paths
from arrowfeed.engine.report import FAST, Report
from arrowfeed.tasks.options import options_of, read_setting
from arrowfeed.tasks.trl.preparation import Adapter, head_of, warn_of_ignored
from arrowfeed.trainers.trl.images import is_vision_data
from arrowfeed.trainers.trl.leak_probe import refuse_leaky_packing
from arrowfeed.trainers.trl.reference_logps import cache_reference_logps
from arrowfeed.trainers.trl.relaxed_checks import relaxed_checks

ADAPTERS = {
    "SFTTrainer": ("sft", "SFTAdapter"),
    "DPOTrainer": ("preference", "DPOAdapter"),
    "KTOTrainer": ("preference", "KTOAdapter"),
    "RewardTrainer": ("preference", "RewardAdapter"),
}

_VISION = "vision data, which TRL's collator prepares"


class _State:
    """Kept on the trainer."""

    def __init__(self) -> None:
        self.prepared: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.relaxed = ExitStack()


def host_class(trainer_type: type) -> type:
    for base in trainer_type.__mro__:
        if base.__module__.startswith("trl.") and base.__name__ in ADAPTERS:
            return base
    raise TypeError(
        f"FastPrepareMixin must come before one of TRL's {', '.join(ADAPTERS)} in the list of base classes."
    )


def _adapter_of(host: type) -> type[Adapter]:
    module, name = ADAPTERS[host.__name__]
    return getattr(import_module(f"arrowfeed.tasks.trl.{module}"), name)


def argument(function: Callable[..., Any], name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """None if the call does not give it."""
    return kwargs[name] if name in kwargs else _positional(function, args).get(name)


def _positional(function: Callable[..., Any], args: tuple) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, args, strict=False))


def construct(trainer: Any, constructor: Callable[..., None], args: tuple, kwargs: dict[str, Any]) -> None:
    """Run the host's bound `__init__`."""
    trainer.prepare_reports, trainer._arrowfeed = {}, _State()
    host, config = host_class(type(trainer)), argument(constructor, "args", args, kwargs)
    positional = _positional(constructor, args)
    args = (*(_loaded(name, value, config) for name, value in positional.items()), *args[len(positional) :])
    kwargs = {name: _loaded(name, value, config) for name, value in kwargs.items()}
    fast = read_setting(config, "fast_prepare", True) and not read_setting(config, "skip_prepare_dataset", False)
    train, collator = (argument(constructor, name, args, kwargs) for name in ("train_dataset", "data_collator"))
    has_images = fast and host.__name__ != "RewardTrainer" and is_vision_data(train, collator)
    with trainer._arrowfeed.relaxed as relaxed:
        if has_images:
            warn_of_ignored(options_of(config, _adapter_of(host).options_type), _VISION)
        elif fast and host.__name__ == "SFTTrainer":
            relaxed.enter_context(relaxed_checks(sys.modules[host.__module__], config))
        constructor(*args, **kwargs)
    if not trainer.prepare_reports and getattr(trainer, "_is_vision_dataset", False):
        _publish(trainer, config, Report(name="train", path="host", reason=_VISION))
    elif not trainer.prepare_reports:
        _publish(trainer, config, Report(name="train", path="host", reason="the trainer skipped preparation"))
    if fast and host.__name__ == "SFTTrainer":
        refuse_leaky_packing(trainer)


def _loaded(name: str, value: Any, config: Any) -> Any:
    """A path in place of a dataset is loaded."""
    if name not in ("train_dataset", "eval_dataset"):
        return value
    if name == "eval_dataset" and type(value) is dict:
        return {key: _loaded(name, dataset, config) for key, dataset in value.items()}
    value = loaded_if_paths(value, on_bad_row=read_setting(config, "on_bad_row", "error"))
    if name == "train_dataset" and isinstance(value, Dataset):
        head_of(value, "train")  # TRL answers an empty dataset with StopIteration.
    return value


def prepare_dataset(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Answer a call of `_prepare_dataset`. `method` is the next one in line, bound."""
    state: _State = trainer._arrowfeed
    state.relaxed.close()
    host = host_class(type(trainer))
    adapter_type = _adapter_of(host)
    call = _positional(host._prepare_dataset, (trainer, *args)) | kwargs  # type: ignore[attr-defined]
    del call["self"]
    # `evaluate` hands the members of a dict of datasets back for a second preparation.
    if id(call.get("dataset")) in state.prepared:
        return call["dataset"]
    if reason := _unknown_preparation(method, host, call, adapter_type):
        warnings.warn(f"arrowfeed leaves the preparation to the trainer, because {reason}.", stacklevel=2)
        with fork_safe(getattr(call.get("args"), "dataset_num_proc", None)):
            prepared = method(*args, **kwargs)
        report = Report(name=str(call.get("dataset_name", "train")), path="host", reason=reason)
    else:
        prepared, report = adapter_type(trainer, method, call).prepare()
        state.prepared[id(prepared)] = prepared
        precomputes = getattr(call["args"], "precompute_ref_log_probs", False)
        if precomputes and report.path == FAST and isinstance(prepared, Dataset):
            cache_reference_logps(trainer, prepared)
    _publish(trainer, call.get("args"), report)
    return prepared


def _unknown_preparation(
    method: Callable[..., Any], host: type, call: Mapping[str, Any], adapter: type[Adapter]
) -> str | None:
    if method.__module__ != host.__module__:
        return f"{method.__qualname__} is not TRL's own. Put FastPrepareMixin after that class to speed it up"
    if set(call) != set(adapter.parameters):
        return "this release of TRL passes other arguments to _prepare_dataset"
    return None


def _publish(trainer: Any, config: Any, report: Report) -> None:
    if report.name == "train" and "train" in trainer.prepare_reports:  # An evaluation set under that key.
        report.name = "eval_train"
    trainer.prepare_reports[report.name] = report
    if getattr(config, "process_index", 0) == 0 and read_setting(config, "print_report", True):
        print(report, file=sys.stderr)
