"""A batch's trace attributes no token wrongly, whatever has happened to the rows and whoever collates them."""

import copy
import pickle

import pytest
import torch
from transformers import BatchEncoding
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from arrowfeed.core.names import TRACE
from arrowfeed.training.examples import TracingCollator
from arrowfeed.training.tree_batches import TreeCollator

TRLS = DataCollatorForLanguageModeling(pad_token_id=0)


def traced(lengths, lines, weights=()):
    spans = {"span_length": lengths * bool(weights), "span_part": [1] * len(weights), "span_weight": list(weights)}
    return {TRACE: {"length": lengths, "origin": [7] * len(lines), "line": lines, **spans}}


def trace_of(rows, collate=TRLS, is_sft=True):
    return TracingCollator(collate, is_sft=is_sft, is_training=True)(rows).trace


def test_rows_without_the_column_have_an_example_of_no_place_for_each_document_or_tree():
    packed = trace_of(
        [{"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [2, 3]}, {"input_ids": [6, 7], "seq_lengths": [2]}]
    )
    assert packed.owners.tolist() == [[0, 0, 1, 1, 1], [2, 2, -1, -1, -1]]
    assert (packed.origins.tolist(), packed.trained_tokens.tolist()) == ([0, 0, 0], [1, 2, 1])
    tree = {"tree_ids": [1] * 6, "labels": [-100, 1] * 3, "branch_starts": [0, 1, 0], "branch_lengths": [2, 2, 2]}
    assert trace_of([tree], TreeCollator(TRLS)).owners.tolist() == [[0, 0, 0, 0, 1, 1]]


def test_a_row_that_was_cut_keeps_its_place_only_if_it_is_one_example():
    trace = trace_of([{"input_ids": [1, 2, 3]} | traced([5], [4]), {"input_ids": [1, 2, 3]} | traced([2, 3], [5, 6])])
    assert (trace.origins.tolist(), trace.lines.tolist()) == ([7, 0], [4, 0])


def test_a_users_collator_may_cut_the_rows_and_never_sees_the_column():
    def cutting(rows):
        assert all(row.keys() == {"input_ids"} for row in rows)
        return BatchEncoding(TRLS([{"input_ids": row["input_ids"][:3]} for row in rows]))

    rows = [{"input_ids": [1, 2, 3, 4]} | traced([2, 2], [1, 2], [2, 3]), {"input_ids": [5, 6]} | traced([2], [3])]
    made = TracingCollator(cutting, is_sft=True, is_training=True)(rows)
    # A worker pickles a batch, and pinning copies it.
    for batch in (pickle.loads(pickle.dumps(made)), copy.copy(made), made.to("cpu")):
        assert batch.input_ids.tolist() == [[1, 2, 3], [5, 6, 0]]
        assert batch.trace.owners.tolist() == [[0, 0, 1], [2, 2, -1]]
        assert batch.trace.weights.tolist() == [[2, 2, 3], [1, 1, 0]]


def test_a_trained_token_that_the_collator_adds_makes_the_owners_unknown():
    rows = [{"input_ids": [1, 2]} | traced([2], [1])]
    trace = trace_of(rows, lambda rows: TRLS([{"input_ids": [*row["input_ids"], 9]} for row in rows]))
    assert trace.owners is None and trace.lines.tolist() == [1]


def test_a_batch_of_the_users_own_class_stays_one():
    class Own(dict):
        pass

    collate = TracingCollator(lambda rows: Own(TRLS(rows)), is_sft=True, is_training=True)
    assert type(collate([{"input_ids": [1, 2]}])) is Own


def test_the_order_of_a_users_pairs_is_checked():
    trls = DataCollatorForPreference(pad_token_id=0)
    rows = [
        {"prompt_ids": [1, number], "chosen_ids": [3], "rejected_ids": [4, 4]} | traced([1], [number], [number])
        for number in (1, 2)
    ]
    trace = trace_of(rows, lambda rows: trls(rows), is_sft=False)
    assert (trace.weights.tolist(), trace.trained_tokens.tolist()) == ([1, 2], [3, 3])
    assert trace.owners.tolist() == [[0, 0, 0, -1], [1, 1, 1, -1], [0] * 4, [1] * 4]
    with pytest.raises(ValueError, match="your collator moves or changes"):
        trace_of(rows, lambda rows: trls(rows[::-1]), is_sft=False)


def test_a_kept_column_cannot_take_the_place_of_an_input():
    collate = TracingCollator(TRLS, is_sft=True, columns=("attention_mask",))
    with pytest.raises(ValueError, match="is an input of the model"):
        collate([{"input_ids": [1, 2], "attention_mask": torch.ones(2)}])


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": [1, 2], "labels": 1}, {"input_ids": [3], "labels": None}],
        [{"input_ids": [1, 2]}, {"text": "a"}],
        [{"input_ids": [1, 2]}, None],
        [{"input_ids": [[1, 2], [3]]}, {"input_ids": "a"}],
        [BatchEncoding({"input_ids": torch.ones(1, 2)})] * 2,
    ],
)
@pytest.mark.parametrize("is_sft", [True, False])
def test_the_rows_of_a_users_loader_may_hold_anything(rows, is_sft):
    def collate(given):
        assert list(map(id, given)) == list(map(id, rows))
        return TRLS([{"input_ids": [7, 8, 9]}] * 2)

    trace = getattr(TracingCollator(collate, is_sft=is_sft, is_training=True)(rows), "trace", None)
    assert trace is None or (trace.owners is None and trace.origins.tolist() == [0, 0])


@pytest.mark.parametrize(
    "own", [{"labels": torch.ones(2)}, {"labels": ["a"]}, {"attention_mask": torch.ones(2, 2, dtype=torch.bfloat16)}]
)
def test_a_users_batch_of_pairs_may_hold_more(own):
    rows = [{"chosen_ids": [1, 2], "rejected_ids": [3, 4]} | traced([1], [1])]
    batch = {"input_ids": torch.tensor([[1, 2], [3, 4]]), "attention_mask": torch.ones(2, 2)} | own
    assert trace_of(rows, lambda rows: batch, is_sft=False).trained_tokens.tolist() == [4]
