"""TRL's supervised trainer and its config, on arrowfeed's preparation."""

from dataclasses import dataclass

import trl

from arrowfeed.trainers.mixin import FastPrepareMixin
from arrowfeed.trainers.options import SFTOptions


@dataclass
class SFTConfig(SFTOptions, trl.SFTConfig):
    """`trl.SFTConfig` with the settings of docs/sft.md."""


class SFTTrainer(FastPrepareMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""
