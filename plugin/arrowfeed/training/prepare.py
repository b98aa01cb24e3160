"""The public door: a dataset prepared exactly as a trainer would prepare it, with no model and no trainer."""

import difflib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers
from datasets import Dataset, IterableDataset
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ranks import reading_own_rows
from arrowfeed.engine.folders import named_splits
from arrowfeed.engine.load import loaded_if_paths
from arrowfeed.engine.report import Report
from arrowfeed.hosts.grpo import prepare_prompts
from arrowfeed.hosts.prepared import following
from arrowfeed.hosts.prepared_labels import describe_sources
from arrowfeed.hosts.standalone import NAMES, WITH_IMAGES, Standalone, data_has_images, set_tokens_and_template
from arrowfeed.io.files import is_url
from arrowfeed.io.hub import find_splits
from arrowfeed.planning.sources import Mixture, as_mixture, evaluated_beside, with_held_out
from arrowfeed.settings.options import SFTOptions, TRLOptions, loader_for, publish
from arrowfeed.settings.written import RECIPE_ENTRIES, WRITTEN
from arrowfeed.training.collators import trl_collator
from arrowfeed.training.saving import save

KINDS = (*NAMES, "grpo", "mlm", "draft")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    kind: str
    dataset: Any
    eval_datasets: dict[str, Any]
    """By name. A single one is "eval"."""
    reports: dict[str, Report]
    """Under "train", and the name of each evaluation set."""
    collator: Callable[[list[Any]], dict[str, Any]]
    processing_class: Any
    args: Any = field(default=None, repr=False)
    """The settings, with their defaults."""
    labels: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    """Under the names of `reports`, the settings with which each source was labelled."""

    @property
    def report(self) -> Report:
        return self.reports["train"]

    def save(self, path_or_url: Any) -> None:
        """Write a folder for arrowfeed's trainers, and for `datasets`. The set "eval" is its split "test"."""
        save(self, path_or_url, {"eval": "test"})


@reading_own_rows()  # A rank may be the only one that makes this call.
def prepare_dataset(
    source: Any,
    processing_class: Any,
    kind: str = "sft",
    *,
    eval_dataset: Any = None,
    formatting_func: Callable[[dict[str, Any]], str] | None = None,
    **settings: Any,
) -> Prepared:
    """The rows that the trainer of this `kind` would train on. They share the cache with that trainer.

    Args:
        source: A dataset, a path, a URL, a list of paths, a name on the Hub, or the entries of a mixture. Of
            several splits, "train" is the training set and "test" the evaluation set.
        processing_class: A tokenizer, a processor, or a model's name. A name gives the processor only if the data
            has images. As in TRL, it is changed in place by `eos_token`, `pad_token` and `chat_template_path`, and
            given a padding token if it has none.
        kind: "sft", "dpo", "kto", "reward", "grpo", "mlm" or "draft".
        eval_dataset: A dataset or a path, or a dict of them, in place of the split "test".
        formatting_func: As for `SFTTrainer`.
        **settings: Fields of that kind's config, such as `max_length` and `packing`, with the same defaults.
    """
    if kind not in KINDS:
        raise ValueError(f"`kind` is {kind!r}, but must be one of {KINDS}.")
    if formatting_func is not None and kind != "sft":
        raise ValueError(f'`formatting_func` is for kind="sft", not {kind!r}. Leave it out.')
    args = with_defaults(kind, settings)
    if isinstance(source, PreTrainedTokenizerBase | ProcessorMixin):
        raise TypeError("The first argument is the data, and the second the tokenizer. Swap them.")
    model = None
    if isinstance(processing_class, str | os.PathLike) and not str(processing_class).endswith(".model"):
        model, processing_class = processing_class, AutoTokenizer.from_pretrained(processing_class)
    if kind != "mlm" and not isinstance(processing_class, PreTrainedTokenizerBase | ProcessorMixin):
        raise TypeError(
            f"`processing_class` is a {type(processing_class).__name__}, but must be a tokenizer or a processor."
        )
    # MLM reads files itself, and only as far as it needs them.
    load: Any = (lambda data: data) if kind == "mlm" else partial(loaded_if_paths, load=loader_for(args))
    source, eval_dataset = named_splits(source, eval_dataset)
    if isinstance(source, str | os.PathLike) or is_url(source):
        wanted = ("train", "test") if eval_dataset is None else ("train",)
        source = find_splits(str(source), None, wanted, load, streaming=kind == "mlm")
    splits = source if isinstance(source, Mapping) else {"train": source}
    if "train" not in splits:
        raise DataError(f'The dataset has no split "train", only {list(splits)}. Pass the one to train on.')
    eval_dataset = splits.get("test") if eval_dataset is None else eval_dataset
    args = following(splits["train"], args, kind, with_defaults(kind, {}))

    def opened(data: Any, name: str) -> Any:
        data = as_mixture(load(data), kind, args, name, formats=formatting_func is not None)
        if kind != "mlm" and not isinstance(data, Dataset | IterableDataset | Mixture):
            raise TypeError(f"The {name} dataset is a {type(data).__name__}, but must be a Dataset, a path or a name.")
        return data

    train = opened(splits["train"], "train")
    if isinstance(eval_dataset, Mapping):
        given = {"eval_train" if name == "train" else name: data for name, data in eval_dataset.items()}
        eval_dataset = {name: opened(data, name) for name, data in given.items() if data is not None}
    elif eval_dataset is not None:
        eval_dataset = opened(eval_dataset, "eval")

    prepare: Any
    collator: Any
    if model and kind in WITH_IMAGES and hasattr(_config_of(model), "vision_config") and data_has_images(train, args):
        processing_class = transformers.AutoProcessor.from_pretrained(model)
    if kind in NAMES:
        set_tokens_and_template(processing_class, args)
        prepare = Standalone(kind, processing_class, args, formatting_func)
        reports, collator = prepare.reports, trl_collator(kind, tokenizer_of(processing_class), args)
    else:
        reports, (prepare_one, collator) = {}, _steps_of(kind)

        def prepare(data: Any, name: str) -> Any:
            dataset, report = prepare_one(data, processing_class, args, name)
            publish(reports, report, args)
            return dataset

    dataset = prepare(evaluated_beside(train, eval_dataset), "train")
    others = with_held_out(train, eval_dataset)
    others = others if isinstance(others, Mapping) else {} if others is None else {"eval": others}
    prepared = {name: prepare(data, name) for name, data in others.items()}
    if kind in NAMES and prepare.has_images:
        from arrowfeed.images.expansion import Expander
        from arrowfeed.training.images import ImageCollator

        config = _config_of(processing_class.tokenizer.name_or_path)
        collator = ImageCollator(collator, Expander(processing_class), config)
    shapes = prepare.shapes if kind in NAMES else {}
    labels = {
        name: describe_sources(data, args, kind, shapes.get(name, {}))
        for name, data in {"train": train, **others}.items()
    }
    return Prepared(
        kind=kind,
        dataset=dataset,
        eval_datasets=prepared,
        reports=reports,
        collator=collator,
        processing_class=processing_class,
        args=args,
        labels=labels,
    )


def _config_of(name: Any) -> Any:
    with suppress(OSError, ValueError):  # A folder that holds only a tokenizer.
        return AutoConfig.from_pretrained(name, trust_remote_code=False) if name else None
    return None


def _masked(texts: Any, tokenizer: Any, args: Any, name: str) -> tuple[Any, Report]:
    from arrowfeed.training.mlm.dataset import StreamingMLMDataset
    from arrowfeed.training.mlm.mixture import build_dataset

    if args.packing:
        warn(
            "An encoder ignores the `document_ids` of a packed batch. Make its attention mask and positions from "
            "them, or turn packing off: otherwise the texts of a row see each other."
        )
    dataset = build_dataset(texts, tokenizer, args, name)
    if name != "train" and isinstance(dataset, StreamingMLMDataset):
        dataset = dataset.with_fixed_masks()
    report = getattr(dataset, "report", None) or Report(name=name)
    report.name = name
    return dataset, report


def _steps_of(kind: str) -> tuple[Any, Any]:
    """What prepares one dataset, and the collator. MLM and drafts import torch, which TRL's kinds can do without."""
    if kind == "grpo":
        return prepare_prompts, list
    if kind == "draft":
        from arrowfeed.training.eagle3.batches import collate
        from arrowfeed.training.eagle3.config import prepare_split

        return prepare_split, collate
    from arrowfeed.training.mlm.items import collate_trimmed

    return _masked, collate_trimmed


def with_defaults(kind: str, settings: dict[str, Any]) -> Any:
    """A config itself is not made, because that would claim devices and start a process group."""
    if kind in ("mlm", "draft"):
        from arrowfeed.training.eagle3.config import DraftConfig
        from arrowfeed.training.mlm.config import MLMConfig

        types: list[Any] = [MLMConfig if kind == "mlm" else DraftConfig]
    else:
        import trl

        types = [getattr(trl, f"{NAMES.get(kind, 'GRPO')}Config"), SFTOptions if kind == "sft" else TRLOptions]
    known = {item.name: item for each in types for item in fields(each)}
    for name in settings.keys() - {*known, WRITTEN, RECIPE_ENTRIES}:
        close = difflib.get_close_matches(name, known, n=1)
        raise TypeError(
            f"{types[0].__name__} has no setting {name!r}." + "".join(f" Did you mean {word}?" for word in close)
        )
    defaults = {
        name: item.default if item.default_factory is MISSING else item.default_factory()
        for name, item in known.items()
    }
    args = SimpleNamespace(**defaults | {WRITTEN: list(settings)} | settings)
    if isinstance(getattr(args, "dataset_kwargs", None), str):
        from arrowfeed.training.mlm.config import json_object

        args.dataset_kwargs = json_object("dataset_kwargs", args.dataset_kwargs)
    if getattr(args, "packing_strategy", None) == "bfd-requeue":  # Its earlier name, which TRL still takes.
        args.packing_strategy = "bfd_split"
    return args
