"""The datasets that are prepared before TRL's constructor runs: mixtures, images, and the prompts of GRPO.

TRL decides how to read a dataset by its first row. It calls no `_prepare_dataset` for images, and GRPO has none at all.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from transformers import AutoProcessor, AutoTokenizer

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import FAST, Report
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.grpo import check_reward_arguments, has_same_prompts, prepare_prompts
from arrowfeed.hosts.preparation import LeftToTRL
from arrowfeed.hosts.standalone import Standalone, data_has_images, set_tokens_and_template
from arrowfeed.planning.sources import Mixture, evaluated_beside, with_held_out
from arrowfeed.settings.options import publish, read_setting
from arrowfeed.trainers.trl.image_probe import stop_packing, with_probed_packing
from arrowfeed.trainers.trl.leak_probe import checks_packing
from arrowfeed.trainers.trl.reference_logps import cache_reference_logps
from arrowfeed.training.prepare import with_defaults


def with_prepared_datasets(trainer: Any, kind: str, call: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, by name."""
    if not hasattr(args := call.get("args"), "model_init_kwargs"):  # TRL will make its own config.
        args = with_defaults(kind, {item.name: getattr(args, item.name) for item in fields(args)} if args else {})
    # The environment may make the prompts.
    reason = "an environment_factory" if call.get("environment_factory") is not None else None
    processing_class = cache(lambda: _processing_class(kind, call, args))
    ahead = Ahead(trainer, kind, args, processing_class, call.get("formatting_func"), reason, call.get("reward_funcs"))
    given, evaluated = call.get("train_dataset"), call.get("eval_dataset")
    if trainer._arrowfeed.may_prepare_images and isinstance(given, IterableDataset):
        _check_that_ranks_agree(ahead.has_images(given))
    if kind == "sft" and checks_packing(args) and ahead.has_images({"train": given, "eval": evaluated}):
        if call.get("processing_class") is None:  # Under the revision that the model is about to be loaded with.
            call["processing_class"] = _loaded_processing_class(kind, call, args)
        call = with_probed_packing(call, args, ahead.processing_class())
    train = ahead.prepared(evaluated_beside(given, evaluated), "train")
    if kind == "grpo" and isinstance(given, Mixture) and isinstance(train, Dataset):
        ahead = replace(ahead, columns=train.column_names)
    others = ahead.prepared(with_held_out(given, evaluated), "eval")
    if kind == "grpo" and "train" in trainer.prepare_reports and isinstance(train, Dataset):
        check_reward_arguments(call.get("reward_funcs"), train.column_names)
    return call | {key: data for key, data in (("train_dataset", train), ("eval_dataset", others)) if data is not None}


def _check_that_ranks_agree(has_images: bool) -> None:
    if len(set(gather_object([has_images]))) > 1:
        raise DataError(
            "The first rows of the stream have images on some ranks only. Set image_dir to say that all may."
        )


@dataclass(frozen=True)
class Ahead:
    trainer: Any
    kind: str
    args: Any
    processing_class: Callable[[], Any]
    formatting_func: Any = None
    reason: str | None = None
    """Why all is left to TRL."""
    rewards: Any = None
    columns: Sequence[str] = ()
    """Reward functions get each column of a mixture, also for the held-out rows of a source that lacks it."""

    def prepared(self, data: Any, name: str) -> Any:
        """Any other data is given back as it is."""
        if isinstance(data, dict):
            return {
                key: self.prepared(part, "eval_train" if key == "train" and self.kind != "grpo" else key)
                for key, part in data.items()
            }
        state, has_images = self.trainer._arrowfeed, self.has_images(data)
        is_raw = isinstance(data, Dataset | IterableDataset) and id(data) not in state.prepared
        if is_raw and has_images and {"chosen_ids", IMAGE_REFS} <= set(data.column_names or ()) and not record_of(data):
            state.has_images, state.prepared[id(data)] = True, data
            return data
        # Once TRL has seen prepared rows, it no longer knows how to read the other datasets.
        if not (isinstance(data, Mixture) or (is_raw and (self.kind == "grpo" or has_images or state.has_images))):
            return data
        datasets = [source.dataset for source in data.sources] if isinstance(data, Mixture) else [data]
        if reason := self._obstacle(datasets, name):
            return self._joined(data, name, reason)
        with Peers.of_process_group().together():
            if self.kind == "grpo":
                prepared, report = self._prompts(data, datasets, name)
            else:
                standalone = Standalone(self.kind, self.processing_class(), self.args, self.formatting_func)
                try:
                    prepared, report = standalone.prepare(data, name)
                except LeftToTRL as error:
                    return self._left_to_trl(data, name, str(error))
        state.has_images |= has_images
        publish(self.trainer.prepare_reports, report, self.args)
        if (
            getattr(self.args, "precompute_ref_log_probs", False)
            and report.path == FAST
            and isinstance(prepared, Dataset)
        ):
            cache_reference_logps(self.trainer, prepared)
        self.trainer._arrowfeed.prepared[id(prepared)] = prepared
        return prepared

    def _prompts(self, data: Any, datasets: list[Any], name: str) -> tuple[Any, Report]:
        """An evaluation set that needs no change stays the user's own object, as it does in TRL."""

        def prepare() -> tuple[Any, Report]:
            prepared, report = prepare_prompts(data, self.processing_class(), self.args, name, self.rewards)
            if not any("prompt_ids" in head_of(own, name).column_names for own in datasets):
                prepared = prepared.remove_columns(["prompt_ids"])
            for column in self.columns if isinstance(prepared, Dataset) else ():
                if column not in prepared.features:
                    prepared = prepared.add_column(column, [None] * len(prepared))
            return prepared, report

        prepared, report = prepare()
        if isinstance(data, Mixture) or name == "train":
            return prepared, report
        if has_same_prompts(data, prepared):
            return data, report
        # A stream's report has now counted the rows that were compared.
        return (prepared, report) if isinstance(prepared, Dataset) else prepare()

    def has_images(self, data: Any) -> bool:
        """That arrowfeed is to prepare."""
        if not self.trainer._arrowfeed.may_prepare_images or id(data) in self.trainer._arrowfeed.prepared:
            return False
        return any(map(self.has_images, data.values())) if isinstance(data, dict) else data_has_images(data, self.args)

    def _left_to_trl(self, data: Any, name: str, reason: str) -> Any:
        datasets = [source.dataset for source in data.sources] if isinstance(data, Mixture) else [data]
        if name != "train" or not all({"image", "images"} & set(head_of(own, name).column_names) for own in datasets):
            raise DataError(
                f"The {name} dataset has images that only TRL's collator can prepare ({reason}). "
                "Give all the data in TRL's layout, with an `images` column, and set fast_prepare=False."
            )
        warn(f"TRL's own collator prepares the images, and nothing is packed ({reason}).")
        self.trainer._arrowfeed.may_prepare_images = False
        if self.kind == "sft":
            stop_packing(self.args)
        return self._joined(data, name, reason)

    def _joined(self, data: Any, name: str, reason: str) -> Any:
        if not isinstance(data, Mixture):
            return data
        return data.joined(self.kind, self.args, name, reason, self.formatting_func)

    def _obstacle(self, datasets: list[Any], name: str) -> str | None:
        if not read_setting(self.args, "fast_prepare", True):
            return "fast_prepare=False"
        if read_setting(self.args, "skip_prepare_dataset", False):
            return "skip_prepare_dataset=True"
        if self.reason:
            return self.reason
        if any(isinstance(own, Dataset) and own.format["type"] == "custom" for own in datasets):
            return "a dataset has a transform"
        if self.kind == "reward" or self.trainer._arrowfeed.may_prepare_images:
            return None
        has_column = any({"image", "images"} & set(head_of(own, name).column_names) for own in datasets)
        return "the data has images" if has_column else None


def _loaded_processing_class(kind: str, call: dict[str, Any], args: Any) -> Any:
    loader: Any = AutoTokenizer if kind in ("grpo", "reward") else AutoProcessor
    loading = {key: value for key, value in (args.model_init_kwargs or {}).items() if key == "revision"}
    name, trusted = getattr(call["model"], "name_or_path", call["model"]), getattr(args, "trust_remote_code", False)
    return loader.from_pretrained(name, trust_remote_code=trusted, **loading)


def _processing_class(kind: str, call: dict[str, Any], args: Any) -> Any:
    """As the constructor will have it."""
    if (processing_class := call.get("processing_class")) is None:
        processing_class = _loaded_processing_class(kind, call, args)
    if kind == "grpo":
        return processing_class
    if getattr(args, "chat_template_path", None):  # The constructor resizes the model for the tokens that it adds.
        processing_class = copy.deepcopy(processing_class)
    set_tokens_and_template(processing_class, args)
    return processing_class
