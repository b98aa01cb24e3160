"""TRL's GRPO trainer, in a module of its own because importing that loads whatever vLLM is installed."""

from dataclasses import dataclass

import trl

from arrowfeed.tasks.options import TRLOptions, without_split_flag
from arrowfeed.trainers.trl.trainers import FastPrepareMixin


@without_split_flag
@dataclass
class GRPOConfig(TRLOptions, trl.GRPOConfig):
    """`trl.GRPOConfig` with arrowfeed's settings."""


class GRPOTrainer(FastPrepareMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments. Prompts come from data of any shape, and each is computed once."""
