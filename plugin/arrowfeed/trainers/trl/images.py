"""Models that take images: who prepares the data, the collator, and the files of a processor that is not loaded."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from transformers import PretrainedConfig, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils import cached_file

from arrowfeed.chat.compat import attention_of, takes_images
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.hosts import compat
from arrowfeed.hosts.trl import TRL_IMAGE_COLUMNS
from arrowfeed.images.expansion import Expander
from arrowfeed.route.request import Request
from arrowfeed.schema.examples import USUAL_ROLES
from arrowfeed.trainers.compat import is_sharded
from arrowfeed.trainers.trl.folding_choice import HAS_IMAGES
from arrowfeed.training.images import ImageCollator

_LAYOUTS = (("messages",), ("prompt", "completion"), ("chosen", "rejected"), ("text",))
_EXAMPLE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def are_ours_to_prepare(request: Request, call: dict[str, Any]) -> bool:
    """Return whether the data has images that arrowfeed prepares. `call` has the constructor's arguments by name."""
    settings = request.settings
    if settings.has_own_collator or settings.skip_prepare_dataset or not settings.fast_prepare:
        return False
    if request.kind.image_host is None or not _model_takes_images(call):
        return False
    found = request.holds_images()
    if any(split.is_streamed for split in request.splits) and len(set(gather_object([found]))) > 1:
        raise DataError(
            "The first rows of the stream have images on some ranks only. Set image_dir to say that all may."
        )
    return found


def _model_takes_images(call: dict[str, Any]) -> bool:
    if call.get("processing_class") is not None:
        return takes_images(call["processing_class"])
    if not isinstance(model := call["model"], str):
        return hasattr(getattr(model, "config", None), "vision_config")
    with suppress(OSError):  # The constructor says what is wrong with the name.
        revision = (call["args"].model_init_kwargs or {}).get("revision")
        return "vision_config" in PretrainedConfig.get_config_dict(model, revision=revision)[0]
    return False


def were_prepared_elsewhere(request: Request, call: dict[str, Any]) -> bool:
    """Such rows must not reach a collator for text, which would train them without their pixels."""
    datasets = [source.dataset for split in request.splits for source in split.sources]
    if not any(IMAGE_REFS in (getattr(each, "column_names", None) or ()) for each in datasets):
        return False
    if request.settings.has_own_collator:
        return isinstance(call["data_collator"], ImageCollator)
    if request.settings.skip_prepare_dataset and not isinstance(call.get("processing_class"), PreTrainedTokenizerBase):
        return True
    raise DataError(
        "The data was prepared with images, which would be trained without their pixels. Give the trainer the model's "
        "processor, and leave fast_prepare on."
    )


def collate_images(trainer: Any) -> None:
    """Gives the trainer the collator for prepared rows with images, once it has any."""
    if not trainer._arrowfeed.has_images:
        return
    compat.keep_columns(trainer, [IMAGE_REFS])
    trainer.accelerator.dataloader_config.dispatch_batches = False  # It would slice the pixels as if they were rows.
    if isinstance(trainer.data_collator, ImageCollator):
        return
    args, config, expander = trainer.args, trainer.model.config, Expander(trainer.processing_class)
    text = config.get_text_config()
    looks_both_ways = "token_type_ids" in expander.layout.type_keys
    if "flash" in str(attention_of(text)) and (looks_both_ways or getattr(text, "use_bidirectional_attention", None)):
        raise ValueError(
            f"{config.model_type} models attend both ways within an image, which FlashAttention cannot do. "
            'Set attn_implementation="sdpa".'
        )
    needs_tower = args.world_size > 1 and (is_sharded(trainer) or not args.ddp_find_unused_parameters)
    trainer.data_collator = ImageCollator(trainer.data_collator, expander, config, always_has_image=needs_tower)
    if choice := trainer._arrowfeed.folding_choice:
        choice.stop_folding(HAS_IMAGES)


def go_to_trls_collator(request: Request, *, every_source: bool = False) -> bool:
    """Return whether the training rows have a column of images, by which TRL decides that."""
    found = [_is_vision_data(source.dataset, request) for source in (request.train.sources if request.train else ())]
    return all(found) if every_source else any(found)


def _is_vision_data(dataset: Any, request: Request) -> bool:
    """Raises for rows that TRL's collator would fail on or misread."""
    if not isinstance(dataset, Dataset | IterableDataset):
        return False
    if dataset.column_names is not None and TRL_IMAGE_COLUMNS.isdisjoint(dataset.column_names):
        return False
    row: dict[str, Any] = next(iter(dataset), {})
    if (column := max(TRL_IMAGE_COLUMNS.intersection(row), default=None)) is None:
        return False
    if request.settings.has_own_collator or request.kind.generates or not request.settings.fast_prepare:
        return True
    has_layout = any(all(name in row for name in layout) for layout in _LAYOUTS)
    if not (has_layout and all(_is_readable(row[name]) for name in _EXAMPLE_COLUMNS if name in row)):
        raise DataError(
            f"The train dataset has the column {column!r}, but its examples in {list(row)} are not in TRL's layout, "
            "which its collator needs. Write them as `messages`, or as `prompt` with `completion` "
            "or with `chosen` and `rejected`, each message with a `role` and a `content`. "
            f"For another layout, pass your own `data_collator`. To train on the text alone, remove {column!r}."
        )
    return True


def _is_readable(value: Any) -> bool:
    if not isinstance(value, list):
        return not isinstance(value, dict)
    return all(isinstance(message, dict) and message.get("role") in USUAL_ROLES for message in value)


def keep_processor_files(trainer: Any, model_name: str, revision: str | None) -> None:
    """Puts them beside the model and in each checkpoint. They are copied, since loading them can need torchvision."""
    names = _PROCESSOR_FILES + ("chat_template.json",) * (trainer.processing_class.chat_template is None)
    files = []
    for name in names:
        with suppress(OSError):  # A model has only some of them.
            files.append(Path(cached_file(model_name, name, revision=revision)))
    trainer.add_callback(_CopyFiles(files))


class _CopyFiles(TrainerCallback):
    def __init__(self, files: list[Path]) -> None:
        self._files = files

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._copy(args, Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._copy(args, Path(args.output_dir))

    def _copy(self, args: Any, folder: Path) -> None:
        for file in self._files * args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copyfile(file, folder / file.name)
