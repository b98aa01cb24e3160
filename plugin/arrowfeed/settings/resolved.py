"""All that decides how data is prepared, read once from a config of any kind."""

from collections.abc import Callable, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from functools import partial
from typing import Any

from datasets import Dataset

from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Run
from arrowfeed.engine.load import load_with
from arrowfeed.engine.store import open_store
from arrowfeed.io.files import Paths
from arrowfeed.settings.options import (
    IMPLY_ASSISTANT_ONLY,
    NO_MIXING,
    MixOptions,
    SFTOptions,
    is_on,
    is_users_field,
    read_setting,
    warn_of_mistyped_keys,
    with_settings,
)

NO_TRAINER = "only arrowfeed's SFT trainer takes trees, so rows that are prepared ahead need tree_rows=True"


def _attribute(default: Any) -> Any:
    """Declare a setting of TRL's or transformers'. A key of that name in `dataset_kwargs` is something else."""
    return field(default=default, metadata={"is_attribute": True})


@dataclass(kw_only=True)
class Settings(SFTOptions):
    """Checked and frozen values. A setting that a kind of training does not have is at its default."""

    config: Any = field(repr=False, compare=False)
    """The config that these were read from, for the code of other libraries. It is never changed."""

    max_length: int | None = _attribute(None)
    truncation_mode: str = _attribute("keep_start")
    packing: bool = _attribute(False)
    eval_packing: bool | None = _attribute(None)
    packing_strategy: str = _attribute("bfd")
    dataset_text_field: str = _attribute("text")
    assistant_only_loss: bool = _attribute(False)
    completion_only_loss: bool | None = _attribute(None)
    shuffle_dataset: bool = _attribute(False)
    seed: int = _attribute(42)
    data_seed: int | None = _attribute(None)
    disable_tqdm: bool = _attribute(False)
    skip_prepare_dataset: bool = False

    chat_template: str | None = None
    is_preformatted: bool = False
    train_only_last_turn: bool = False

    # The rest is known to the way in, and is in no config.
    formatting_func: Callable[[dict[str, Any]], str] | None = None
    has_own_collator: bool = False
    task_columns: frozenset[str] = frozenset()
    """Columns that are known to decide what a prompt's completion is worth, such as a reward function's parameters."""
    unprepared: str | None = None
    """Why the trainer is to get the rows as they are, if it is. They are still joined and held out."""
    trainer_attributes: Mapping[str, Any] = field(default_factory=dict)
    """What an override has set on the trainer for TRL's preparation to read."""
    trains_completions_only: bool | None = None
    """What the training set has made of `completion_only_loss=None`. As in TRL, that holds for evaluation too."""
    tree_obstacle: str | None = NO_TRAINER
    """Why whoever gets the rows cannot train on trees, or None if it can."""

    @classmethod
    def of(cls, config: Any, **known: Any) -> "Settings":
        """Read a config. `known` has the values that the way in adds."""
        warn_of_mistyped_keys(config)
        values = {}
        for item in fields(cls):
            if item.name in _NOT_IN_A_CONFIG:
                continue
            if not item.metadata.get("is_attribute"):
                values[item.name] = read_setting(config, item.name, item.default)
            elif not is_users_field(config.__class__, item.name):
                values[item.name] = getattr(config, item.name, item.default)
        return cls(config=config, **values, **known)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fast_prepare and any(is_on(getattr(self, name)) for name in IMPLY_ASSISTANT_ONLY):
            self.assistant_only_loss = True
        self._is_frozen = True

    def __setattr__(self, name: str, value: Any) -> None:
        # `frozen=True` is not available to a subclass of the options, which the users' configs also derive from.
        if "_is_frozen" in vars(self):
            raise FrozenInstanceError(f"Settings are frozen. Use `changed({name}=...)`.")
        super().__setattr__(name, value)

    def changed(self, **changes: Any) -> "Settings":
        """Return these settings with other values, which a copy of the config then has too."""
        in_config = {name: value for name, value in changes.items() if name not in _NOT_IN_A_CONFIG}
        known = {name: value for name, value in changes.items() if name in self.__dataclass_fields__}
        return replace(self, config=with_settings(self.config, in_config) if in_config else self.config, **known)

    def read_again(self, config: Any) -> "Settings":
        """Return the settings of a config that may have changed, with what the way in has added to these."""
        return Settings.of(config, **{name: getattr(self, name) for name in _NOT_IN_A_CONFIG if name != "config"})

    def without_mixing(self) -> "Settings":
        return self.changed(**NO_MIXING) if self.asked() else self

    @property
    def mixing(self) -> MixOptions:
        return MixOptions(**{name: getattr(self, name) for name in NO_MIXING})

    @property
    def mixing_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def packs(self, split: str) -> bool:
        return self.packing if split == "train" or self.eval_packing is None else self.eval_packing

    def open_executor(self) -> Executor:
        return Executor(open_store(self.prepare_cache_dir), kind=self.executor)

    def run(self, name: str) -> Run:
        return Run(name=name, on_bad_row=self.on_bad_row, progress=not self.disable_tqdm, executor=self.open_executor())

    def loader(self, on_bad_row: str | None = None) -> Callable[[Paths], Dataset]:
        """Return `load_data`, with this cache, executor and policy for bad rows."""
        return partial(_load, self, on_bad_row or self.on_bad_row)


_NOT_IN_A_CONFIG = (
    *("config", "formatting_func", "trainer_attributes", "has_own_collator"),
    *("task_columns", "unprepared", "trains_completions_only", "tree_obstacle"),
)


def _load(settings: Settings, on_bad_row: str, paths: Paths) -> Dataset:
    return load_with(settings.open_executor(), paths, on_bad_row=on_bad_row)
