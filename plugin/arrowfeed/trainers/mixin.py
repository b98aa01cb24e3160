"""The mixin that gives any of TRL's four trainers arrowfeed's preparation."""

from typing import Any

from arrowfeed.prepare.report import Report
from arrowfeed.trainers import hosts
from arrowfeed.trainers.packed_stream import resumable_if_packed
from arrowfeed.trainers.stream_resume import StreamResumeMixin


class FastPrepareMixin(StreamResumeMixin):
    """List it before TRL's trainer: `class MyTrainer(FastPrepareMixin, trl.SFTTrainer)`.

    `train_dataset` and `eval_dataset` may then also be paths, which `load_data` reads.
    """

    prepare_reports: dict[str, Report]
    """What happened to each dataset, under "train", "eval" or its own key."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if any(base.__module__.startswith("trl.") for base in order[: order.index(FastPrepareMixin)]):
            raise TypeError(f"FastPrepareMixin must come before TRL's trainer in the base classes of {cls.__name__}.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hosts.construct(self, super().__init__, args, kwargs)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        return hosts.prepare_dataset(self, super()._prepare_dataset, args, kwargs)

    def _train_stream(self) -> Any:
        return resumable_if_packed(self)
