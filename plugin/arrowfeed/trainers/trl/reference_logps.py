"""Keeps what TRL computes for `precompute_ref_log_probs` in arrowfeed's cache.

TRL stores the values beside the dataset's first file, where here they would outlive the run. Its key lacks the
settings and, under ZeRO-3, the weights, and every rank must be able to read what rank 0 wrote. So TRL only computes:
rank 0 keeps the columns under a complete key, and sends them to the other ranks.
"""

import json
import uuid
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import datasets
import pyarrow as pa
import torch
import trl
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset, concatenate_datasets
from datasets.fingerprint import get_temporary_cache_files_directory
from xxhash import xxh3_128

from arrowfeed.core.names import TRACE
from arrowfeed.engine.chain import SHARD_BYTES
from arrowfeed.engine.keys import code_key, key_of, table_key
from arrowfeed.engine.store import open_store
from arrowfeed.hosts.compat import PRECOMPUTE
from arrowfeed.io.compat import fingerprint_of, indices_of, set_fingerprint, without_dataset_caching
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import overrides
from arrowfeed.trainers.trl.steps import folding_batches

_SETTINGS = ("ld_alpha", "loss_type", "max_length", "truncation_mode", "bf16", "fp16", "tf32")


def cache_reference_logps(trainer: Any, prepared: Dataset) -> None:
    """Call with each prepared dataset, before the trainer runs its reference on it."""
    if overrides(trainer, PRECOMPUTE, "compute_ref_log_probs"):
        # No key describes what the user's method computes, so no later run may find its values.
        set_fingerprint(prepared, uuid.uuid4().hex[:16])
    else:
        setattr(trainer, PRECOMPUTE, partial(_with_reference_logps, trainer))


def _with_reference_logps(trainer: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    def stock(*args: Any, **kwargs: Any) -> Any:
        with folding_batches(trainer, logs=False):
            return getattr(type(trainer), PRECOMPUTE)(trainer, *args, **kwargs)

    if not isinstance(dataset, Dataset):
        return stock(dataset, *args, **kwargs)
    dataset = getattr(dataset, "downloaded", dataset)  # The reference reads every row.
    key, is_main = _key(trainer, dataset), trainer.accelerator.is_main_process
    if indices_of(dataset) is not None:  # Adding columns would do this, here and once more in TRL.
        dataset = dataset.flatten_indices()
    cache = open_store(read_setting(trainer.args, "prepare_cache_dir", None))
    entry = cache.find(f"reference/{key}") if key and is_main else None
    columns = _from_rank_0(entry.read() if entry else None)
    if columns is None:
        columns = _from_rank_0(_computed(lambda: stock(dataset, *args, **kwargs), dataset.column_names, is_main))
        if key and is_main:
            cache.get(f"reference/{key}", lambda facts: [columns])
    return concatenate_datasets([dataset, Dataset(columns, fingerprint=uuid.uuid4().hex[:16])], axis=1)


def _from_rank_0(table: pa.Table | None) -> pa.Table | None:
    return broadcast_object_list([table])[0]


def _computed(compute: Callable[[], Dataset], old_columns: list[str], is_main: bool) -> pa.Table | None:
    """Return the columns that TRL adds. A rank above 0 may return None."""
    try:
        with without_dataset_caching():
            table = compute().data.table
    except FileNotFoundError as error:
        # After the pass and its last barrier, each rank looks for rank 0's file in a temporary folder of its own.
        if not is_main and get_temporary_cache_files_directory() in str(error):
            return None
        raise
    return table.drop_columns(old_columns).replace_schema_metadata()


def _key(trainer: Any, dataset: Dataset) -> str | None:
    """Return the key of the values in the cache, or None if they may not be reused."""
    reference = trainer.model if trainer.ref_model is None else trainer.ref_model
    digests, absent = zip(*gather_object([_local_weights(reference)]), strict=True)
    collator = trainer.data_collator
    is_known = type(collator).__module__.startswith("trl.")  # No key describes what other code does to the rows.
    if set.intersection(*absent) or not (is_known and datasets.is_caching_enabled()):
        return None
    model = trainer.accelerator.unwrap_model(reference)
    settings = [[getattr(trainer.args, name, None) for name in _SETTINGS], vars(collator), _adapters(model)]
    described = json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else repr(value))
    return key_of(_rows_key(dataset), described, trl.__version__, model.config.to_json_string(use_diff=False), digests)


def _rows_key(dataset: Dataset) -> Any:
    """The trace does not count, so that the values outlast a move of the source files, and other weights."""
    if dataset.format["type"] == "custom":
        return fingerprint_of(dataset)
    rows = DatasetRows(dataset, [name for name in dataset.format["columns"] if name != TRACE])
    return [code_key(), *(table_key(rows.read(*bounds)) for bounds in rows.cut(SHARD_BYTES, 1))]


def _adapters(model: Any) -> list[Any]:
    """Return what the weights do not show: how PEFT applies them, and which of them are in use."""
    configs = {name: vars(config) for name, config in getattr(model, "peft_config", {}).items()}
    layers = [layer for layer in model.modules() if hasattr(type(layer), "adapter_layer_names")]
    return [configs, [(layer.active_adapters, layer.disable_adapters) for layer in layers]]


def _local_weights(model: Any) -> tuple[str, set[str]]:
    """Return a digest of this rank's part of the weights, and the names of those of which it can read nothing."""
    digest, absent = xxh3_128(), set()
    for name, weight in chain(model.named_parameters(), model.named_buffers()):
        if content := _local_bytes(weight):
            digest.update(f"{name} {weight.dtype}".encode())
            digest.update(content)
        else:
            absent.add(name)
    return digest.hexdigest(), absent


def _local_bytes(weight: Any) -> memoryview | None:
    if (part := getattr(weight, "ds_tensor", None)) is None:
        part = weight.to_local() if hasattr(weight, "to_local") else weight
    elif part.numel() != part.ds_numel:  # ZeRO-3 has moved it to disk.
        return None
    try:
        return part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    except (RuntimeError, TypeError):  # A `meta` tensor, or a quantized type that hides its bytes.
        return None
