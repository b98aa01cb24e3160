"""TRL's four trainers and their configs, on arrowfeed's preparation."""

from dataclasses import dataclass
from typing import Any

import trl

from arrowfeed.engine.report import Report
from arrowfeed.tasks.options import SFTOptions, TRLOptions
from arrowfeed.tasks.trl.compat import PrepareHook
from arrowfeed.trainers.stream_resume import StreamResumeMixin
from arrowfeed.trainers.trl import construction
from arrowfeed.trainers.trl.packed_stream import resumable_if_packed


class FastPrepareMixin(PrepareHook, StreamResumeMixin):
    """List it before TRL's trainer: `class MyTrainer(FastPrepareMixin, trl.SFTTrainer)`.

    Its datasets, and those given to `evaluate` and `predict`, may then also be paths or URLs, which `load_data` reads.
    """

    prepare_reports: dict[str, Report]
    """What happened to each dataset, under "train", "eval" or its own key."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if any(base.__module__.startswith("trl.") for base in order[: order.index(FastPrepareMixin)]):
            raise TypeError(f"FastPrepareMixin must come before TRL's trainer in the base classes of {cls.__name__}.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        construction.construct(self, super().__init__, args, kwargs)

    _instead_of = construction.prepare_dataset

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return construction.evaluate(self, super().evaluate, args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return construction.predict(self, super().predict, args, kwargs)

    def _train_stream(self) -> Any:
        return resumable_if_packed(self)


@dataclass
class SFTConfig(SFTOptions, trl.SFTConfig):
    """`trl.SFTConfig` with the settings of docs/sft.md."""


class SFTTrainer(FastPrepareMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


@dataclass
class DPOConfig(TRLOptions, trl.DPOConfig):
    """`trl.DPOConfig` with arrowfeed's settings."""


class DPOTrainer(FastPrepareMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


@dataclass
class KTOConfig(TRLOptions, trl.KTOConfig):
    """`trl.KTOConfig` with arrowfeed's settings."""


class KTOTrainer(FastPrepareMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


@dataclass
class RewardConfig(TRLOptions, trl.RewardConfig):
    """`trl.RewardConfig` with arrowfeed's settings."""


class RewardTrainer(FastPrepareMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""
