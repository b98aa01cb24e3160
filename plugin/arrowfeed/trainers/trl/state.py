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
        self.tree_choice: Any = None
        self.has_trees = self.trains_on_trees = False
        """Whether any dataset has tree rows, and whether the training set does."""
        self.has_plain_rows = self.has_probed_packing = False
        self.collected: Any = None
        """The micro-batches of a trainer that generates, until their passes are planned."""
        self.longest_prompt = 0
        """It is measured only for `max_batch_tokens`."""
        self.has_one_eval_set = False
        self.is_preparing = False
        self.folding_choice: Any = None
        self.followed: Any = None
        """The batch whose loss is being computed."""
        self.weighted: Any = None
        self.has_untraced_batches = self.weights_reach_the_gradient = False
        self.step_losses: Any = None
        self.lists_sources = False
        """Whether the user has named the sources of the training set."""
        self.trls_attributes: dict[str, Any] | None = None
        """The `attributes_of` the trainer as TRL's constructor has set them."""

    def __getstate__(self) -> dict[str, Any]:
        """Weak references cannot be pickled, and the copies of the datasets will have other ids."""
        return vars(self) | {"prepared": list(self.prepared.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, prepared=WeakValueDictionary({id(each): each for each in state["prepared"]}))

    def changed_attributes(self, trainer: Any) -> dict[str, Any]:
        before = self.trls_attributes or {}
        return {name: value for name, value in attributes_of(trainer).items() if value != before.get(name)}


def attributes_of(trainer: Any) -> dict[str, Any]:
    """Return what TRL's preparation reads from the trainer, and a user's code may therefore set."""
    return {name: vars(trainer).get(name) for name in ("chat_template", "completion_only_loss")}


def trl_class(trainer_type: type) -> Any:
    for base in trainer_type.__mro__:
        if base.__module__.startswith("trl.trainer.") and base.__name__ in TRL_KINDS:
            return base
    raise TypeError(
        f"FastPrepareMixin must come before one of TRL's {', '.join(TRL_KINDS)} in the list of base classes."
    )
