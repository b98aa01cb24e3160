"""Every use of a private name of transformers' Trainer, and where it has put a model's weights.

tests/test_compat.py fails when one of the names goes.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env
from transformers import Trainer
from transformers.integrations import is_fsdp_enabled, is_fsdp_managed_module

from arrowfeed.core.compat import replaced
from arrowfeed.training.shard_order import order_for

LOAD_CHECKPOINT, LOAD_BEST_MODEL = "_load_from_checkpoint", "_load_best_model"
TRAIN_SAMPLER = "_get_train_sampler"
LOSS_METHODS = ("training_step", "compute_loss", "_compute_loss")
SAVE_RANDOM_STATE = "_save_rng_state"
AFTER_A_STEP, SAVE_CHECKPOINT = "_maybe_log_save_evaluate", "_save_checkpoint"

# The methods of `trl.experimental` are as unknown to us as a user's.
_KNOWN_TRAINERS = ("transformers.", "trl.trainer.", "arrowfeed.")


class TrainerHooks(Trainer):
    """Calls methods of our own from those of Trainer that have no public counterpart."""

    _kept_columns: tuple[str, ...] = ()
    """Trainer hides the columns that the model does not take from the collator, but for these."""
    _in_checkpoint = False

    def _write_model(self, folder: str, *, to_resume: bool) -> bool:
        """Write the model and return True, or return False to leave that to Trainer."""
        return False

    def _sampler_for(self, dataset: Any) -> Any:
        """Return the sampler for this training set, or None for Trainer's own."""

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with replaced(self, "_in_checkpoint", True):
            super()._save_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._write_model(output_dir or self.args.output_dir, to_resume=self._in_checkpoint):
            super()._save(output_dir, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        sampler = order_for(self, dataset) or self._sampler_for(dataset)
        return super()._get_train_sampler(train_dataset) if sampler is None else sampler

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns.extend(name for name in self._kept_columns if name not in self._signature_columns)


def overrides(trainer: Any, *names: str) -> bool:
    """Return whether the user has their own version of one of these methods, anywhere among the base classes."""
    for base in type(trainer).__mro__:
        for name in vars(base).keys() & names:
            # `functools.wraps` can give a user's method TRL's module, and a user can assign one to TRL's class.
            modules = (base.__module__, getattr(vars(base)[name], "__module__", ""))
            if not all(module.startswith(_KNOWN_TRAINERS) for module in modules):
                return True
    return False


def batching_of(trainer: Any) -> tuple[int, Any]:
    """Return the size of a training batch, and its collator."""
    return trainer._train_batch_size, trainer._get_collator_with_removed_columns(trainer.data_collator, "Training")


def restore_batch_size(trainer: Any) -> None:
    """Early releases put a checkpoint's batch size in place of the config's, and so resume at the wrong row."""
    if not trainer.args.auto_find_batch_size:
        trainer._train_batch_size = trainer.args.train_batch_size


def run_folder(trainer: Any, trial: Any) -> str:
    """Return the folder of the checkpoints. Each trial of a search for hyperparameters has its own."""
    return trainer._get_output_dir(trial)


def use_one_gpu(args: Any) -> None:
    args._n_gpu = 1


def has_whole_weights(model: Any) -> bool:
    """ZeRO-3 empties the weights. FSDP can load them on rank 0 only, and leave the others zeros or `meta` tensors."""
    return not is_fsdp_enabled() and not any(
        weight.is_meta or hasattr(weight, "ds_tensor") or hasattr(weight, "device_mesh")
        for weight in model.parameters()
    )


def will_be_sharded(args: Any) -> bool:
    """Tell from the config and the launcher, before there is a trainer, whether the model will be sharded."""
    launched = any(
        parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in ("FSDP", "DEEPSPEED", "PARALLELISM_CONFIG")
    )
    return bool(launched or args.fsdp or args.deepspeed or getattr(args, "parallelism_config", None))


def has_own_loss(trainer: Any) -> bool:
    """Return whether the user's code computes the loss."""
    if callable(trainer.compute_loss_func):  # TRL sets it to a string, as a flag for Trainer.
        return True
    return overrides(trainer, *LOSS_METHODS) or any(_is_set_by_the_user(trainer, name) for name in LOSS_METHODS)


def _is_set_by_the_user(trainer: Any, name: str) -> bool:
    """Return whether the object has a method of its own. Ours, which wrap the class's, do not count."""
    if name not in vars(trainer):
        return False
    method = vars(trainer)[name]
    while isinstance(method, partial) and getattr(method.func, "__module__", "").startswith("arrowfeed."):
        method = method.args[0]
    return getattr(method, "__func__", None) is not getattr(type(trainer), name, False)


def compiles(args: Any) -> bool:
    """Return whether the trainer compiles its model, as its config or accelerate's launcher may ask."""
    plugin = AcceleratorState().dynamo_plugin if is_initialized() else TorchDynamoPlugin()
    return bool(args.torch_compile) or plugin.backend != DynamoBackend.NO


def splits_rows(trainer: Any) -> bool:
    """Return whether tensor or context parallelism divides the work of each row among several ranks."""
    parallelism = trainer.accelerator.parallelism_config
    return parallelism is not None and parallelism.non_data_parallel_size > 1


def ranks_with_same_rows(trainer: Any) -> int:
    """Return how many ranks in turn are given the same batch."""
    return getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1)


def count_items(trainer: Any, batches: list[Any]) -> Any:
    """Return `num_items_in_batch` for a step of these batches. All ranks must ask together."""
    return trainer._get_num_items_in_batch(batches, trainer.args.device)


def will_split_rows(args: Any, model: Any) -> bool:
    """Tell the same from the config, the launcher and the model, before there is a trainer."""
    parallelism = getattr(args, "parallelism_config", None)
    if parallelism is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        parallelism = ParallelismConfig()
    is_tensor_parallel = (getattr(model, "tp_size", None) or 1) > 1
    return is_tensor_parallel or (parallelism is not None and parallelism.non_data_parallel_size > 1)


def is_sharded(trainer: Any) -> bool:
    """Return whether the model is sharded, or will be. All ranks must then run the wrapped model together."""
    return bool(
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or splits_rows(trainer)
        or not has_whole_weights(trainer.model)
    )


@contextmanager
def without_synchronising(trainer: Any, model: Any) -> Iterator[None]:
    """Run the block as Trainer runs a micro-batch that is not the last of its step."""
    accelerator, state = trainer.accelerator, trainer.accelerator.gradient_state
    if not accelerator.sync_gradients:  # Trainer has already seen to it.
        yield
        return
    deferring: AbstractContextManager[Any]
    if state.plugin_kwargs.get("sync_each_batch") or trainer.is_deepspeed_enabled:
        deferring = nullcontext()
    elif getattr(trainer, "is_distributed_loading_by_transformers", False) and is_fsdp_managed_module(trainer.model):
        deferring = trainer._defer_fsdp_gradient_reduction()
    else:
        deferring = accelerator.no_sync(model)
    state._set_sync_gradients(False)
    try:
        with deferring:
            yield
    finally:
        state._set_sync_gradients(True)
