"""What arrowfeed keeps on a TRL trainer, as `trainer._arrowfeed`."""

from typing import Any
from weakref import WeakValueDictionary

from arrowfeed.route.kinds import KINDS, Kind
from arrowfeed.settings.resolved import Settings

TRL_KINDS = {f"{kind.title}Trainer": kind for kind in KINDS.values() if kind.is_trls}
"""By the name of TRL's trainer."""


class AddedState:
    def __init__(self, trainer: Any) -> None:
        self.stock = trl_class(type(trainer))
        self.kind: Kind = TRL_KINDS[self.stock.__name__]
        self.later_settings: Settings | None = None
        """For the data that is given to `evaluate` and `predict`."""
        self.prepared: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """The datasets that must not be prepared again, by their `id`."""
        self.has_images = False
        """Whether rows have images that arrowfeed has prepared."""
        self.has_one_eval_set = False
        self.is_preparing = False
        self.steps: Any = None


def trl_class(trainer_type: type) -> Any:
    for base in trainer_type.__mro__:
        if base.__module__.startswith("trl.") and base.__name__ in TRL_KINDS:
            return base
    raise TypeError(
        f"FastPrepareMixin must come before one of TRL's {', '.join(TRL_KINDS)} in the list of base classes."
    )
