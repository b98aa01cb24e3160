"""TRL's preference trainers and their configs, on arrowfeed's preparation."""

from dataclasses import dataclass

import trl

from arrowfeed.trainers.mixin import FastPrepareMixin
from arrowfeed.trainers.options import HostOptions


@dataclass
class DPOConfig(HostOptions, trl.DPOConfig):
    """`trl.DPOConfig` with arrowfeed's settings."""


class DPOTrainer(FastPrepareMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


@dataclass
class KTOConfig(HostOptions, trl.KTOConfig):
    """`trl.KTOConfig` with arrowfeed's settings."""


class KTOTrainer(FastPrepareMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


@dataclass
class RewardConfig(HostOptions, trl.RewardConfig):
    """`trl.RewardConfig` with arrowfeed's settings."""


class RewardTrainer(FastPrepareMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""
