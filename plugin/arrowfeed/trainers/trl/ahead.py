"""The datasets that are prepared before TRL's constructor runs: mixtures, and the prompts of GRPO.

TRL decides how to read a dataset by its first row, and GRPO has no `_prepare_dataset` at all.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import AutoProcessor, AutoTokenizer

from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import FAST
from arrowfeed.tasks.grpo import check_reward_arguments, prepare_prompts
from arrowfeed.tasks.mixture.sources import Mixture, with_held_out
from arrowfeed.tasks.options import publish, read_setting
from arrowfeed.tasks.trl.preparation import head_of
from arrowfeed.tasks.trl.standalone import Standalone, set_tokens_and_template
from arrowfeed.trainers.trl.reference_logps import cache_reference_logps
from arrowfeed.training.prepare import with_defaults


def with_prepared_datasets(trainer: Any, kind: str, call: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, by name."""
    if not hasattr(args := call.get("args"), "model_init_kwargs"):  # TRL will make its own config.
        args = with_defaults(kind, {item.name: getattr(args, item.name) for item in fields(args)} if args else {})
    # The environment may make the prompts.
    reason = "an environment_factory" if call.get("environment_factory") is not None else None
    ahead = Ahead(
        trainer, kind, args, cache(lambda: _processing_class(kind, call, args)), call.get("formatting_func"), reason
    )
    train = ahead.prepared(given := call.get("train_dataset"), "train")
    if kind == "grpo" and isinstance(given, Mixture) and isinstance(train, Dataset):
        ahead = replace(ahead, columns=train.column_names)
    others = ahead.prepared(with_held_out(given, call.get("eval_dataset")), "eval")
    if kind == "grpo" and "train" in trainer.prepare_reports and isinstance(train, Dataset):
        check_reward_arguments(call.get("reward_funcs"), train.column_names)
    return call | {key: data for key, data in (("train_dataset", train), ("eval_dataset", others)) if data is not None}


@dataclass(frozen=True)
class Ahead:
    trainer: Any
    kind: str
    args: Any
    processing_class: Callable[[], Any]
    formatting_func: Any = None
    reason: str | None = None
    """Why all is left to TRL."""
    columns: Sequence[str] = ()
    """Reward functions get each column of a mixture, also for the held-out rows of a source that lacks it."""

    def prepared(self, data: Any, name: str) -> Any:
        """Any other data is given back as it is."""
        if isinstance(data, dict):
            return {
                key: self.prepared(part, "eval_train" if key == "train" and self.kind != "grpo" else key)
                for key, part in data.items()
            }
        is_raw = isinstance(data, Dataset | IterableDataset) and id(data) not in self.trainer._arrowfeed.prepared
        if not (isinstance(data, Mixture) or (is_raw and self.kind == "grpo")):
            return data
        datasets = [source.dataset for source in data.sources] if isinstance(data, Mixture) else [data]
        if reason := self._obstacle(datasets, name):
            return data.joined(self.args, name, reason) if isinstance(data, Mixture) else data
        with Peers.of_process_group().together():
            if self.kind == "grpo":
                prepared, report = prepare_prompts(data, self.processing_class(), self.args, name)
            else:
                standalone = Standalone(self.kind, self.processing_class(), self.args, self.formatting_func)
                prepared, report = standalone.prepare(data, name)
        publish(self.trainer.prepare_reports, report, self.args)
        if self.kind == "grpo" and not any("prompt_ids" in head_of(own, name).column_names for own in datasets):
            prepared = prepared.remove_columns("prompt_ids")
        for column in self.columns if isinstance(prepared, Dataset) else ():
            prepared = prepared if column in prepared.features else prepared.add_column(column, [None] * len(prepared))
        if (
            getattr(self.args, "precompute_ref_log_probs", False)
            and report.path == FAST
            and isinstance(prepared, Dataset)
        ):
            cache_reference_logps(self.trainer, prepared)
        self.trainer._arrowfeed.prepared[id(prepared)] = prepared
        return prepared

    def _obstacle(self, datasets: list[Any], name: str) -> str | None:
        if not read_setting(self.args, "fast_prepare", True):
            return "fast_prepare=False"
        if read_setting(self.args, "skip_prepare_dataset", False):
            return "skip_prepare_dataset=True"
        if self.reason:
            return self.reason
        if any(isinstance(own, Dataset) and own.format["type"] == "custom" for own in datasets):
            return "a dataset has a transform"
        has_images = any({"image", "images"} & set(head_of(own, name).column_names) for own in datasets)
        return "the data has images" if has_images and self.kind != "reward" else None


def _processing_class(kind: str, call: dict[str, Any], args: Any) -> Any:
    """As the constructor will have it."""
    if (processing_class := call.get("processing_class")) is None:
        loader: Any = AutoTokenizer if kind in ("grpo", "reward") else AutoProcessor
        loading = {key: value for key, value in (args.model_init_kwargs or {}).items() if key == "revision"}
        name, trusted = getattr(call["model"], "name_or_path", call["model"]), getattr(args, "trust_remote_code", False)
        processing_class = loader.from_pretrained(name, trust_remote_code=trusted, **loading)
    if kind == "grpo":
        return processing_class
    if getattr(args, "chat_template_path", None):  # The constructor resizes the model for the tokens that it adds.
        processing_class = copy.deepcopy(processing_class)
    set_tokens_and_template(processing_class, args)
    return processing_class
