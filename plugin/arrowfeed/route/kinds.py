"""The kinds of training, in one table. Everything that differs between them is looked up here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from arrowfeed.chat.compat import takes_images
from arrowfeed.hosts.draft import DraftHost
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.images import ImageDPOHost, ImageSFTHost
from arrowfeed.hosts.preference import DPOHost, KTOHost, RewardHost
from arrowfeed.hosts.prompts import PromptHost
from arrowfeed.hosts.sft import SFTHost
from arrowfeed.planning.parts import MixedSource
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.images.detection import holds_images
from arrowfeed.training.collators import trl_collator
from arrowfeed.training.eagle3.batches import collate
from arrowfeed.training.mlm.host import MLMHost
from arrowfeed.training.mlm.items import collate_trimmed

_ANY_SHAPE = ("dataset_columns", "as_chat", "on_bad_row")
_IMAGES = ("image_dir", "fetch_images")
_LOSSES = ("assistant_only_loss", "completion_only_loss", "last_turn_only", "split_turns")


@dataclass(frozen=True, kw_only=True)
class Kind:
    name: str
    """Its command, and the value of `kind` and of `--format`."""
    title: str
    """How the names of its trainer and its config begin."""
    host: type[Host]
    image_host: type[Host] | None = None
    collator: Callable[[Any, Any], Any]
    """Given the tokenizer and the config, it returns the function that makes a batch."""
    source_settings: tuple[str, ...] = _ANY_SHAPE
    """The settings that a source of a mixture can have for itself."""
    is_trls: bool = True
    """Whether the trainer is a subclass of TRL's."""
    reads_files: bool = False
    """Whether the host is given paths, so that it can read only as far as it needs."""
    takes_rewards: bool = False
    task_columns: tuple[str, ...] = ()
    """Columns that the trainer reads, and that so tell rows with the same prompt apart."""

    @property
    def generates(self) -> bool:
        return self.host is PromptHost

    def takes_images(self, settings: Settings, processing_class: Any) -> bool:
        """Return whether images would be prepared. A user's own collator expects them as they were given."""
        is_ours = settings.fast_prepare and not (settings.has_own_collator or settings.unprepared)
        return is_ours and self.image_host is not None and takes_images(processing_class)

    def host_of(self, source: MixedSource, settings: Settings, processing_class: Any, split: str) -> Host:
        host = self.host
        if self.image_host and self.takes_images(settings, processing_class) and holds_images(source.dataset, settings):
            host = self.image_host
        return host(source, settings, processing_class, split)


_GRPO = Kind(name="grpo", title="GRPO", host=PromptHost, collator=lambda *_: list, takes_rewards=True)
_KINDS = (
    Kind(
        name="sft",
        title="SFT",
        host=SFTHost,
        image_host=ImageSFTHost,
        collator=partial(trl_collator, "sft"),
        source_settings=(*_ANY_SHAPE, "dataset_text_field", "formatting_func", "on_too_long", *_IMAGES, *_LOSSES),
    ),
    Kind(
        name="dpo",
        title="DPO",
        host=DPOHost,
        image_host=ImageDPOHost,
        collator=partial(trl_collator, "dpo"),
        source_settings=(*_ANY_SHAPE, *_IMAGES),
    ),
    Kind(name="kto", title="KTO", host=KTOHost, collator=partial(trl_collator, "kto")),
    Kind(name="reward", title="Reward", host=RewardHost, collator=partial(trl_collator, "reward")),
    _GRPO,
    replace(_GRPO, name="rloo", title="RLOO"),
    replace(_GRPO, name="distill", title="Distillation", takes_rewards=False, task_columns=("teacher_id",)),
    Kind(
        name="mlm",
        title="MLM",
        host=MLMHost,
        collator=lambda *_: collate_trimmed,
        source_settings=("dataset_text_field", "on_bad_row"),
        is_trls=False,
        reads_files=True,
    ),
    Kind(
        name="draft",
        title="Draft",
        host=DraftHost,
        collator=lambda *_: collate,
        source_settings=(*_ANY_SHAPE, "is_preformatted", "train_only_last_turn"),
        is_trls=False,
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
