"""TRL's trainers and their configs, with arrowfeed's preparation and cheaper steps."""

from typing import Any

import trl
from transformers import Trainer

from arrowfeed.engine.report import Report
from arrowfeed.trainers.stream_resume import install
from arrowfeed.trainers.trl import construction

# Earlier checkpoints name the configs by this module.
from arrowfeed.trainers.trl.configs import DPOConfig as DPOConfig
from arrowfeed.trainers.trl.configs import KTOConfig as KTOConfig
from arrowfeed.trainers.trl.configs import RewardConfig as RewardConfig
from arrowfeed.trainers.trl.configs import SFTConfig as SFTConfig


class FastPrepareMixin(Trainer):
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


install(FastPrepareMixin, construction.HOOKS)


class SFTTrainer(FastPrepareMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class DPOTrainer(FastPrepareMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class KTOTrainer(FastPrepareMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class RewardTrainer(FastPrepareMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""
