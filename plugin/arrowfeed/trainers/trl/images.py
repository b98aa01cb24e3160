"""Models that take images: who prepares the data, the collator, and the files of a processor that is not loaded."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PretrainedConfig, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils import cached_file

from arrowfeed.chat.compat import attention_of, takes_images
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.hosts import compat
from arrowfeed.hosts.standalone import WITH_IMAGES
from arrowfeed.images.expansion import Expander
from arrowfeed.schema.examples import USUAL_ROLES
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import is_sharded
from arrowfeed.trainers.trl.steps import HAS_IMAGES
from arrowfeed.training.images import ImageCollator

_LAYOUTS = (("messages",), ("prompt", "completion"), ("chosen", "rejected"), ("text",))
_EXAMPLE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def may_prepare_images(trainer: Any, kind: str, call: dict[str, Any]) -> bool:
    """A user's own collator or preparation expects the rows as they were given."""
    preparer = getattr(type(trainer), compat.PREPARE, None)
    if kind not in WITH_IMAGES or call.get("data_collator") is not None:
        return False
    if not getattr(preparer, "__module__", "").startswith(("arrowfeed.", "trl.")):
        return False
    if call.get("processing_class") is not None:
        return takes_images(call["processing_class"])
    if not isinstance(model := call.get("model"), str):
        return hasattr(getattr(model, "config", None), "vision_config")
    with suppress(OSError):  # The constructor says what is wrong with the name.
        revision = (getattr(call.get("args"), "model_init_kwargs", None) or {}).get("revision")
        return "vision_config" in PretrainedConfig.get_config_dict(model, revision=revision)[0]
    return False


def expect_prepared_images(trainer: Any, call: dict[str, Any], *, fast: bool) -> None:
    """Rows that were prepared elsewhere must not reach a collator for text, which would train them without pixels."""
    state, given = trainer._arrowfeed, call.get("eval_dataset")
    datasets = [call.get("train_dataset"), *(given.values() if isinstance(given, dict) else [given])]
    if state.has_images or not any(IMAGE_REFS in (getattr(each, "column_names", None) or ()) for each in datasets):
        return
    if (collator := call.get("data_collator")) is not None:
        state.has_images = isinstance(collator, ImageCollator)
    elif read_setting(call.get("args"), "skip_prepare_dataset", False) and not isinstance(
        call.get("processing_class"), PreTrainedTokenizerBase
    ):
        state.has_images = True
    else:
        fix = (
            "Give the trainer the model's processor"
            if fast
            else "Leave fast_prepare on, and give the model's processor"
        )
        raise DataError(f"The data was prepared with images, which would be trained without their pixels. {fix}.")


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
    if steps := trainer._arrowfeed.steps:
        steps.stop_folding(HAS_IMAGES)


def is_vision_data(dataset: Any, collator: Any) -> bool:
    """As TRL decides it. Without the user's own collator, raises for rows that TRL's would fail on or misread."""
    if not isinstance(dataset, Dataset | IterableDataset):
        return False
    columns = dataset.column_names
    if columns is not None and not {"image", "images"} & set(columns):
        return False
    row: dict[str, Any] = next(iter(dataset), {})
    if (column := next((name for name in ("images", "image") if name in row), None)) is None:
        return False
    if collator is not None:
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
