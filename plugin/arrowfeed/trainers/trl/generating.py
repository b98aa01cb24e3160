"""TRL's trainers that generate. They have a module of their own, because importing them loads any installed vLLM."""

import trl

from arrowfeed.trainers.trl.trainers import FastPrepareMixin


class GRPOTrainer(FastPrepareMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments. Prompts come from data of any shape, and each is computed once."""


class RLOOTrainer(FastPrepareMixin, trl.RLOOTrainer):
    """`trl.RLOOTrainer` with the same arguments. Prompts come from data of any shape, and each is computed once."""


class DistillationTrainer(FastPrepareMixin, trl.DistillationTrainer):
    """`trl.DistillationTrainer` with the same arguments. Prompts come from data of any shape."""
