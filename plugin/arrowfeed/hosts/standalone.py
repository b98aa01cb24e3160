"""TRL's preparation without a trainer: what its constructors do to the tokenizer, and the calls that they then make."""

import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from datasets import Dataset, IterableDataset, concatenate_datasets

from arrowfeed.chat.compat import image_token_of, takes_images, tokenizer_of
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.core.ragged import groups_of
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.compat import PREPARE, WithoutTrainer, alone
from arrowfeed.hosts.preference import DPOAdapter, KTOAdapter, RewardAdapter
from arrowfeed.hosts.preparation import Adapter, LeftToTRL, shuffled
from arrowfeed.hosts.relaxed_checks import training_template
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.hosts.sft import SFTAdapter
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.prepare import Mixing
from arrowfeed.planning.sources import MixedSource, Mixture, mix_options, unwrapped
from arrowfeed.settings.options import IMPLY_ASSISTANT_ONLY, publish, read_setting
from arrowfeed.tasks.images.detection import has_images

NAMES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}
"""How the names of each kind's trainer and config begin."""
ADAPTERS: dict[str, type[Adapter]] = {
    "SFTTrainer": SFTAdapter,
    "DPOTrainer": DPOAdapter,
    "KTOTrainer": KTOAdapter,
    "RewardTrainer": RewardAdapter,
}
WITH_IMAGES = ("sft", "dpo")
_TOKEN_COLUMN = re.compile(r".*_(ids|masks?)|labels?|seq_lengths|margin")


def call_for(adapter: type[Adapter], dataset: Any, name: str, processing_class: Any, args: Any, **more: Any) -> dict:
    """The arguments with which a constructor has this dataset prepared."""
    packing = getattr(args, "eval_packing", None) if name != "train" else None
    call = {"dataset": dataset, "processing_class": processing_class, "args": args, "dataset_name": name, **more}
    call["packing"] = getattr(args, "packing", False) if packing is None else packing
    return {parameter: call[parameter] for parameter in adapter.parameters}


def data_has_images(data: Any, args: Any) -> bool:
    """That arrowfeed can prepare. What a transform makes of a row is not known ahead."""
    if isinstance(data, Mixture):
        return any(data_has_images(source.dataset, data.args_of(source, args)) for source in data.sources)
    is_plain = isinstance(data, IterableDataset) or (isinstance(data, Dataset) and data.format["type"] != "custom")
    return is_plain and has_images(data, args)


class Standalone:
    """Call it with the training dataset first."""

    def __init__(self, kind: str, processing_class: Any, args: Any, formatting_func: Any = None) -> None:
        import trl

        if read_setting(args, "skip_prepare_dataset", False):
            raise ValueError("With skip_prepare_dataset there is no preparation to run. Take it out of dataset_kwargs.")
        self._kind, self._processing_class, self._args = kind, processing_class, args
        self._formatting_func = read_setting(args, "formatting_func", formatting_func)
        self._adapter = ADAPTERS[name := f"{NAMES[kind]}Trainer"]
        self._state = WithoutTrainer(getattr(trl, name), tokenizer_of(processing_class), chat_template=None)
        self.reports, self.has_images = self._state.prepare_reports, False
        self.shapes: dict[str, dict[str | None, str]] = {}
        """For SFT, the kind of each dataset's sources by alias, which is None outside a mixture."""
        if kind == "kto":
            weights = {name: getattr(args, name) for name in ("desirable_weight", "undesirable_weight")}
            vars(self._state).update(weights, calculate_KL=args.loss_type != "apo_zero_unpaired")
        if kind == "sft":
            if any(read_setting(args, name, False) for name in IMPLY_ASSISTANT_ONLY):
                args.assistant_only_loss = True
            self._state.chat_template = _training_template(processing_class) if args.assistant_only_loss else None
            self._state.completion_only_loss = bool(args.completion_only_loss)

    def __call__(self, data: Any, name: str) -> Any:
        try:
            prepared, report = self.prepare(data, name)
        except LeftToTRL as reason:
            raise DataError(f"The {name} dataset has images that only TRL's collator can prepare ({reason}).") from None
        publish(self.reports, report, self._args)
        return prepared

    def prepare(self, data: Any, name: str) -> tuple[Any, Report]:
        alias = data.sources[0].alias if isinstance(data, Mixture) else None
        data, args = unwrapped(data, self._args, name)
        # Other ranks may not be making this call.
        with alone(sys.modules[getattr(self._state, PREPARE).__module__]):
            if isinstance(data, Mixture):
                return self._mixed(data, name)
            adapter = (own := self._under(args))._adapter_for(data, name)
            self.has_images |= own.has_images
            prepared = adapter.prepare()
        if self._kind == "sft" and adapter.job is not None:
            self.shapes[name] = {alias: adapter.job.shape.kind}
        return prepared

    def image_differences(self, data: Any, most_rows: int) -> tuple[int, list[str]]:
        """Of one source with images."""
        data, args = (
            (data.sources[0].dataset, data.args_of(data.sources[0], self._args))
            if isinstance(data, Mixture)
            else (data, self._args)
        )
        adapter: Any = self._under(args)._adapter_for(data, "train")
        return adapter.differences(most_rows)

    def _under(self, args: Any) -> "Standalone":
        return (
            self if args is self._args else Standalone(self._kind, self._processing_class, args, self._formatting_func)
        )

    def _adapter_for(self, dataset: Any, name: str) -> Adapter:
        columns, args = head_of(dataset, name).column_names, self._args
        adapter = self._adapter
        if self._has_images(dataset, args):
            from arrowfeed.hosts.images import IMAGE_ADAPTERS

            adapter = IMAGE_ADAPTERS[self._kind]
        elif images := {"image", "images", IMAGE_REFS}.intersection(columns) if adapter is not RewardAdapter else None:
            why = "need the model's processor" if self._kind in WITH_IMAGES else "are prepared only for SFT and DPO"
            raise DataError(
                f"The {name} dataset has the column {min(images)!r}, but images {why}. "
                "To prepare the text alone, remove that column."
            )
        if name == "train" and self._adapter is SFTAdapter and args.completion_only_loss is None:
            self._state.completion_only_loss = {"prompt", "completion"} <= set(columns)
        call = call_for(
            self._adapter, dataset, name, self._processing_class, args, formatting_func=self._formatting_func
        )
        built = adapter(self._state, getattr(self._state, PREPARE), call)
        if self._kind in WITH_IMAGES and takes_images(self._processing_class):
            built.image_token = image_token_of(self._processing_class)
        return built

    def _has_images(self, data: Any, args: Any) -> bool:
        found = self._kind in WITH_IMAGES and takes_images(self._processing_class) and data_has_images(data, args)
        self.has_images |= found
        return found

    def _mixed(self, mixture: Mixture, name: str) -> tuple[Any, Report]:
        adapters: list[Adapter] = []
        images = self._has_images(mixture, self._args)

        def open_part(source: MixedSource, args: Any, *, checks: bool = True) -> SourceJob:
            adapters.append(adapter := self._under(args)._adapter_for(source.dataset, name))
            if reason := adapter.obstacle():
                raise LeftToTRL(reason)
            adapter.checks = checks
            return adapter.part(source)

        options = mix_options(self._args, name)
        is_plain = not (mixture.needs(options) or options.test_split_size or images)
        if mixture.is_streamed and is_plain and _have_equal_columns(mixture):
            # One stream keeps its shards for ranks and loader workers.
            return self._joined(mixture, name, "")
        try:
            if self._kind == "sft":
                mixture.keep_turn_losses_to_chats(
                    self._args, lambda source, args: open_part(source, args, checks=False).job.shape.kind
                )
                adapters.clear()
            mixing = Mixing(mixture, open_part, self._args, name)
        except LeftToTRL as reason:
            if images:
                raise
            return self._joined(mixture, name, str(reason))
        except Mismatch as mismatch:
            if images:
                raise LeftToTRL(f"TRL prepares a sample differently: {mismatch}") from None
            if mixture.is_streamed:
                return self._joined(mixture, name, f"TRL prepares a sample differently: {mismatch}")
            return self._mixed_by_trl(Mixing(mixture, partial(open_part, checks=False), self._args, name))
        if self._kind == "sft":
            jobs: dict[str, Any] = {part.source.alias: part.job for part in mixing.parts}
            self.shapes[name] = {alias: job.shape.kind for alias, job in jobs.items()}
        prepared, report = mixing.prepare()
        report.training_template = any(
            isinstance(each, SFTAdapter) and each.uses_training_template for each in adapters
        )
        return adapters[0].finish(prepared, mixing.parts[0].job, mixing.parts[0].run), report

    def _joined(self, mixture: Mixture, name: str, reason: str) -> tuple[Any, Report]:
        return self.prepare(mixture.joined(self._kind, self._args, name, reason, self._formatting_func), name)

    def _mixed_by_trl(self, mixing: Mixing) -> tuple[Any, Report]:
        """After a failed sample check, arrowfeed still chooses the rows, and each source's are prepared alone."""
        mixture, choice, prepared = mixing.mixture, mixing.choose(), []
        for owner, at in groups_of(choice.owners).items():
            rows = (source := mixture.sources[owner]).dataset.select(choice.rows[at], keep_in_memory=True)
            prepared.append(
                self._under(mixture.args_of(source, self._args))._adapter_for(rows, mixing.name).prepare()[0]
            )
        shared = [name for name in prepared[0].column_names if all(name in own.column_names for own in prepared)]
        tokens = [name for name in shared if _TOKEN_COLUMN.fullmatch(name)]
        features = prepared[0].select_columns(tokens).features
        dataset = concatenate_datasets([own.select_columns(tokens).cast(features) for own in prepared])
        vars(choice.report).update(path="host", reason="the sample check found a difference", rows_out=len(dataset))
        return shuffled(dataset, self._args.seed), choice.report


def _have_equal_columns(mixture: Mixture) -> bool:
    heads = [head_of(source.dataset, source.alias).schema for source in mixture.sources]
    is_stream = [isinstance(source.dataset, IterableDataset) for source in mixture.sources]
    return all(is_stream) and all(head == heads[0] for head in heads)


def _training_template(processing_class: Any) -> str | None:
    from trl.chat_template_utils import get_training_chat_template

    return training_template(get_training_chat_template, processing_class, require_prefix_preservation=False)


def set_tokens_and_template(processing_class: Any, args: Any) -> None:
    from trl import clone_chat_template

    tokenizer = tokenizer_of(processing_class)
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name, None)) is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"`{name}` is {token!r}, which is not in the vocabulary. Name one of its tokens.")
            setattr(tokenizer, name, token)
    if (source := getattr(args, "chat_template_path", None)) is not None:
        if source.endswith((".jinja", ".j2")) and Path(source).is_file():
            processing_class.chat_template = Path(source).read_text(encoding="utf-8")
        else:
            clone_chat_template(_Embeddings(), processing_class, source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


class _Embeddings:
    """All that `clone_chat_template` needs of a model. It fills the tokenizer up to the embeddings' new size."""

    def __init__(self) -> None:
        self.config, self.can_generate = SimpleNamespace(get_text_config=SimpleNamespace), bool

    def resize_token_embeddings(self, new_num_tokens: int, pad_to_multiple_of: int) -> None:
        self.vocab_size = -(-new_num_tokens // pad_to_multiple_of) * pad_to_multiple_of
