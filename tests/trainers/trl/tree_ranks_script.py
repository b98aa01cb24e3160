"""Run by test_tree_training.py on two processes. Each asserts what it sees, and then writes FOLDER/RANK.txt."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.trainers.trl.tree_runs import branches_of, chats, on_branches, on_trees
from tests.training.folding.test_same_training import assert_same_outcome, outcome

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()

for planned in ({}, {"max_batch_tokens": 400, "balance_ranks": True}):
    ours = on_trees(folder, per_device_train_batch_size=2, **planned)
    rows = len(branches_of(ours.train_dataset))
    assert rows % 2 == 0
    stock = on_branches(ours.train_dataset, folder, per_device_train_batch_size=rows // 2)
    assert_same_outcome(outcome(ours), outcome(stock))

own_data = on_trees(folder, data=chats(most_turns=1 + rank), per_device_train_batch_size=2)
assert "input_ids" in own_data.train_dataset.column_names
assert rank == 0 or "only some of the ranks" in str(own_data.prepare_reports["train"])


def sharded(trainer, parts):
    """accelerate offers FSDP2 only on accelerators, so the model is sharded here."""
    model, mesh = trainer.model.train(), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*parts(model.model.layers), model):
        fully_shard(module, mesh=mesh)
    return model


def gradient(trainer, rows, parts=list):
    model = sharded(trainer, parts)
    for trainer.state.global_step in range(3):
        trainer.compute_loss(model, trainer.data_collator(rows)).backward()
    return torch.cat([weight.grad.full_tensor().flatten() for weight in model.model.layers.parameters()])


def with_the_feed_forwards(layers):
    return [*(layer.mlp for layer in layers), *layers]


for family, parts in [("gemma3_text", list), ("qwen3_5_text", list), ("qwen3", with_the_feed_forwards)]:
    try:
        ours = on_trees(folder, family, data=chats(8, most_turns=8))
    except pytest.skip.Exception:
        continue
    own = ours.train_dataset.select([[1, 2], [7]][rank])  # The ranks' trees need different numbers of calls.
    found = gradient(ours, own.to_list(), parts)
    expected = gradient(on_branches(own, folder, family), branches_of(own).to_list(), parts)
    assert (found - expected).norm() < 1e-4 * expected.norm(), family


def as_accelerate_shards(trainer, rows, precision):
    """The final norm and the head are one unit, and there is no autocast."""
    model, mesh = trainer.model.train(), init_device_mesh("cpu", (2,))
    embeddings, tail = model.model.embed_tokens, [model.model.norm, model.lm_head]
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(precision))
    for module in (*model.model.layers, *([] if model.config.tie_word_embeddings else [embeddings])):
        shard(module)
    shard([embeddings, *tail] if model.config.tie_word_embeddings else tail, reshard_after_forward=False)
    shard(model)
    for trainer.state.global_step in range(3):
        trainer.compute_loss(model, trainer.data_collator(rows)).backward()
    return [weight.grad.full_tensor() for weight in model.parameters()]


for is_tied, precision, tolerance in [(True, None, 1e-4), (False, torch.bfloat16, 0.1), (True, torch.bfloat16, 0.1)]:
    tied = {"tie_word_embeddings": is_tied}
    ours = on_trees(folder, model=tied)
    own = ours.train_dataset.select([2 + rank])
    found = as_accelerate_shards(ours, own.to_list(), precision)
    expected = as_accelerate_shards(on_branches(own, folder, model=tied), branches_of(own).to_list(), precision)
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() < tolerance * theirs.norm(), (is_tied, precision)

(folder / f"{rank}.txt").write_text("done")
