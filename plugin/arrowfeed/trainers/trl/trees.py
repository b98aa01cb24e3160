"""Whether an SFT trainer can train on trees, and what it needs once it has some.

The question is asked before the data is prepared, when TRL's constructor has loaded the model but has not yet set up
the trainer. So the answer comes from the constructor's arguments.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object

from arrowfeed.core.compat import has_compiled_part
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TREE_IDS
from arrowfeed.engine.report import Report
from arrowfeed.hosts import compat
from arrowfeed.rows.trees import TREE_COLUMNS
from arrowfeed.settings.resolved import Settings
from arrowfeed.trainers.compat import (
    LOSS_METHODS,
    compiles,
    has_whole_weights,
    overrides,
    will_be_sharded,
    will_split_rows,
)
from arrowfeed.trainers.override import has_own_preparation
from arrowfeed.trainers.trl.image_probe import in_mode, put_on_its_device
from arrowfeed.training.folding.decoder import Decoder, model_in
from arrowfeed.training.folding.guard import problem_with_trees
from arrowfeed.training.tree_batches import TreeCollator


class TreeChoice:
    """Why a trainer cannot take trees. `call` has the arguments of TRL's constructor, and `model` is loaded.

    `inspect` has no trainer, and a model without weights.
    """

    def __init__(self, trainer: Any, call: dict[str, Any], model: Any, settings: Settings) -> None:
        self._args, self._model = call["args"], model
        self._decoder = None if (inner := model_in(model)) is None else Decoder(inner)
        self._has_own_loss = call.get("compute_loss_func") is not None or overrides(trainer, *LOSS_METHODS)
        self._has_own_preparation = trainer is not None and has_own_preparation(type(trainer), trainer._arrowfeed.stock)
        self._was_checked = False
        self.obstacle = _in_settings(call, model, settings) or self._in_model()
        """Why trees would be trained wrongly, or not at all."""
        self._doubt = None if self.obstacle or settings.tree_rows is True else self._why_only_on_request(call)

    @property
    def reason_against(self) -> str | None:
        """Return why the data is not to be prepared as trees."""
        return self.obstacle or self._doubt

    def check_the_rows(self, has_trees: list[bool]) -> None:
        """Check the model if any of the prepared datasets has trees. Each rank may have been given data of its own."""
        if any(theirs != has_trees for theirs in gather_object([has_trees])):
            self.obstacle = "only some of the ranks' datasets have split conversations. For trees, set tree_rows=True"
        elif any(has_trees):
            self.check_the_model()

    def check_the_model(self) -> None:
        """Run folding's guard now, if the model can run. A sharded one is checked in its first step."""
        if self._was_checked or self.obstacle or not self._can_run_now():
            return
        self._was_checked = True
        assert self._decoder is not None
        with _ready_to_train(self._decoder.model, self._args) as device:
            problems = gather_object([problem_with_trees(self._decoder, device)])
        self.obstacle = next(filter(None, problems), None)

    def _can_run_now(self) -> bool:
        return not will_be_sharded(self._args) and has_whole_weights(self._model)

    def _in_model(self) -> str | None:
        if self._decoder is None:
            return "the model is not one of transformers'"
        if obstacle := self._decoder.tree_obstacle():
            return f"the model {obstacle}"
        noise = "neftune_noise_alpha" if self._args.neftune_noise_alpha else self._decoder.noise.setting
        if noise and self._has_own_loss:
            return f"{noise} is above 0, and your own loss may compare branches that share its noise"
        if noise and _has_auxiliary_loss(self._decoder, self._args):
            return f"{noise} is above 0, and the router's auxiliary loss would join branches that share its noise"
        return None

    def _why_only_on_request(self, call: dict[str, Any]) -> str | None:
        """Return what could mean something else for a tree than it does for plain rows."""
        assert self._decoder is not None
        if self._has_own_loss:
            return "your own loss may expect a row for each example. If it does not, set tree_rows=True"
        if self._has_own_preparation:
            return "your _prepare_dataset may expect plain rows from super(). If it does not, set tree_rows=True"
        if call.get("compute_metrics") is not None:
            return "your compute_metrics may expect a row for each example. If it does not, set tree_rows=True"
        if self._args.neftune_noise_alpha:
            return "NEFTune would scale its noise by the size of a tree. To accept that, set tree_rows=True"
        if self._decoder.has_foreign_layers() and not self._can_run_now():
            return "a sharded model with its own code cannot be checked ahead. To try it, set tree_rows=True"
        return None


def _in_settings(call: dict[str, Any], model: Any, settings: Settings) -> str | None:
    adapters = [call.get("peft_config"), *getattr(model, "peft_config", {}).values()]
    if settings.fold_batches is False:
        return "trees run through folding, and fold_batches is False"
    if settings.has_own_collator:
        return "your collator takes plain rows"
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
        return "the adapter adds virtual tokens"
    if will_split_rows(call["args"], model):
        return "tensor or context parallelism splits the work of each row"
    if compiles(call["args"]) or has_compiled_part(model):
        return "torch.compile would build the model again for each new shape"
    return None


def _has_auxiliary_loss(decoder: Decoder, args: Any) -> bool:
    config = decoder.model.config.get_text_config()
    weight = (
        getattr(config, "router_aux_loss_coef", 0) if args.router_aux_loss_coef is None else args.router_aux_loss_coef
    )
    return hasattr(config, "output_router_logits") and bool(weight)


@contextmanager
def _ready_to_train(model: Any, args: Any) -> Iterator[torch.device]:
    """Yield the device to which the model's inputs go."""
    put_on_its_device(model, args)
    precision = torch.float16 if args.fp16 else torch.bfloat16
    autocast = torch.autocast(args.device.type, precision, enabled=args.bf16 or args.fp16)
    with in_mode(model, training=True), torch.enable_grad(), autocast:
        yield model.get_input_embeddings().weight.device


def are_trees(dataset: Any, report: Report) -> bool:
    """A stream may not know its columns, and then its report says."""
    columns = getattr(dataset, "column_names", None)
    return report.tree_rows if columns is None else TREE_IDS in columns


def collate_trees(trainer: Any) -> None:
    """Give the trainer the collator for trees, once it has any. Those of a prepared folder were not its choice."""
    state = trainer._arrowfeed
    if not state.has_trees or state.tree_choice is None:
        return
    state.tree_choice.check_the_model()
    if obstacle := state.tree_choice.obstacle:
        raise DataError(f"The rows are trees, but {obstacle}. Prepare the data again with tree_rows=False.")
    compat.keep_columns(trainer, TREE_COLUMNS)
    trainer.accelerator.dataloader_config.dispatch_batches = False  # It would slice a batch, which is one row.
    if not isinstance(trainer.data_collator, TreeCollator):
        trainer.data_collator = TreeCollator(trainer.data_collator)
