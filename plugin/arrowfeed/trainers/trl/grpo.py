"""TRL's GRPO trainer, in a module of its own because importing that loads whatever vLLM is installed."""

import trl

# Earlier checkpoints name the config by this module.
from arrowfeed.trainers.trl.configs import GRPOConfig as GRPOConfig
from arrowfeed.trainers.trl.trainers import FastPrepareMixin


class GRPOTrainer(FastPrepareMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments. Prompts come from data of any shape, and each is computed once."""
