"""TRL's trainers, with arrowfeed's preparation and cheaper steps."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import trl
from transformers import Trainer

from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.engine.report import Report
from arrowfeed.hosts import compat
from arrowfeed.trainers import stream_resume
from arrowfeed.trainers.compat import LOAD_BEST_MODEL, LOAD_CHECKPOINT, TRAIN_SAMPLER
from arrowfeed.trainers.stream_resume import install
from arrowfeed.trainers.trl import completion_scoring, datasets, renamed_weights, steps
from arrowfeed.trainers.trl.construction import arguments_of, construct
from arrowfeed.trainers.trl.data_wait import logging_data_wait
from arrowfeed.trainers.trl.folding_choice import folding_choice
from arrowfeed.trainers.trl.loaders import traced_loader
from arrowfeed.trainers.trl.planned_evaluation import EVALUATION_HOOKS
from arrowfeed.trainers.trl.planned_steps import planning_steps, plans_steps
from arrowfeed.trainers.trl.run_record import push_without_examples, recording
from arrowfeed.trainers.trl.state import trl_class
from arrowfeed.trainers.trl.traced_steps import following_steps
from arrowfeed.training.examples import BatchOfRows
from arrowfeed.training.shard_order import order_for


def _train_sampler(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """A trainer that generates repeats each prompt, in an order of its own."""
    order = None if compat.generates(trainer) else order_for(trainer, trainer.train_dataset)
    return order or method(*args, **kwargs)


def _train_dataloader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    make = partial(stream_resume.stream_dataloader, trainer, method, args, kwargs)
    return traced_loader(trainer, make, is_training=True, remembers=plans_steps(trainer))


def _prepared_batch(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Trainer makes the batch anew, from its keys alone."""
    given = args[0] if args else next(iter(kwargs.values()))
    prepared = datasets.explaining_unread_prompts(trainer, method, args, kwargs)
    return given.holding(prepared) if isinstance(given, BatchOfRows) and isinstance(prepared, dict) else prepared


def _train(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    # The user's own `get_train_dataloader` may never reach the hook above.
    own_loader = partial(traced_loader, trainer, is_training=True, remembers=False)
    with (
        wrapped(trainer, "get_train_dataloader", own_loader),
        following_steps(trainer, "training_step"),
        planning_steps(trainer),
        logging_data_wait(trainer),
        recording(trainer, args[1] if len(args) > 1 else kwargs.get("trial")),
    ):
        output = stream_resume.train(trainer, method, args, kwargs)
    folding_choice(trainer).report_unpaid_passes(trainer.args)
    return output


METHOD_HOOKS: dict[str, Callable[..., Any]] = {
    **steps.STEP_HOOKS,
    **stream_resume.STREAM_HOOKS,
    **EVALUATION_HOOKS,
    "train": _train,
    "get_train_dataloader": _train_dataloader,
    compat.PREPARE: datasets.prepare_dataset_hook,
    compat.PREPARE_INPUTS: _prepared_batch,
    compat.LOG_PROBABILITIES: completion_scoring.log_probabilities,
    "push_to_hub": push_without_examples,
    "evaluate": datasets.evaluate_hook,
    "predict": datasets.predict_hook,
    LOAD_CHECKPOINT: renamed_weights.load_checkpoint,
    LOAD_BEST_MODEL: renamed_weights.load_best_model,
    TRAIN_SAMPLER: _train_sampler,
}
"""For each method of a trainer, what runs in its place. That gets the trainer, the method itself and its arguments."""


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
        stock = trl_class(type(self))
        original = stock.__init__

        # A class between this one and TRL's may change the arguments, so they are taken where they reach TRL.
        @wraps(original)
        def constructor(trainer: Any, *args: Any, **kwargs: Any) -> None:
            if trainer is self:
                construct(self, original, arguments_of(original, self, args, kwargs))
            else:
                original(trainer, *args, **kwargs)

        with replaced(stock, "__init__", constructor):
            super().__init__(*args, **kwargs)


install(FastPrepareMixin, METHOD_HOOKS)


class SFTTrainer(FastPrepareMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class DPOTrainer(FastPrepareMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class KTOTrainer(FastPrepareMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""


class RewardTrainer(FastPrepareMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` with the same arguments and the same data. `prepare_reports` says what was done to it."""
