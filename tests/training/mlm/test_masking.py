"""Which tokens are chosen, what becomes of them, and what that depends on."""

from itertools import groupby

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from arrowfeed import StreamingMLMDataset
from arrowfeed.training.mlm.dataset import EpochSampler
from tests.training.mlm.tiny import BERT, MODERNBERT, XLMR, hub_tokenizer, plain, table, texts


def whole(dataset):
    return default_collate(dataset.__getitems__(range(len(dataset))))


def near(hits, trials, share):
    return abs(int(hits) - int(trials) * share) < 4 * (int(trials) * share * (1 - share)) ** 0.5


@pytest.mark.parametrize("whole_words", [False, True])
def test_fifteen_percent_are_chosen_and_split_eighty_ten_ten(whole_words):
    tokenizer = hub_tokenizer(BERT)
    data = table(texts(4000, most_words=200))
    batch = whole(StreamingMLMDataset(tokenizer, 128, dataset=data, whole_word_masking=whole_words))
    chosen = batch["labels"] != -100
    given, labels = batch["input_ids"][chosen], batch["labels"][chosen]
    masked, kept = given == tokenizer.mask_token_id, given == labels
    assert near(chosen.sum(), batch["attention_mask"].sum() - 2 * 4000, 0.15)
    assert near(masked.sum(), len(given), 0.8) and near(kept.sum(), len(given), 0.1)
    random = given[~masked & ~kept]
    assert near(len(random), len(given), 0.1)
    assert near((random < len(tokenizer) / 2).sum(), len(random), 0.5) and len(random.unique()) > 0.85 * len(random)


def test_draws_are_independent_between_neighbours_rows_and_epochs(tokenizer):
    dataset = StreamingMLMDataset(tokenizer, 66, dataset=table(["the cat " * 40] * 3000))
    first = whole(dataset)["labels"][:, 1:-1] != -100
    dataset.set_epoch(1)
    second = whole(dataset)["labels"][:, 1:-1] != -100
    for both in (first[:, 1:] & first[:, :-1], first[1:] & first[:-1], first & second, first[1:] & second[:-1]):
        assert near(both.sum(), both.numel(), 0.15**2)
    assert all(near(column.sum(), 3000, 0.15) for column in first.T)


def test_no_special_token_is_chosen_or_inserted(tokenizer):
    data = table([f"{text} [SEP] [MASK] [PAD] unknown [CLS] cat" for text in texts(2000)])
    batch = whole(StreamingMLMDataset(tokenizer, 40, 1.0, dataset=data))
    unmasked = whole(StreamingMLMDataset(tokenizer, 40, apply_mlm_mask=False, dataset=data))["input_ids"]
    special = torch.isin(unmasked, torch.tensor(tokenizer.all_special_ids))
    assert torch.equal(batch["labels"], unmasked.where(~special, -100))
    assert torch.equal(batch["input_ids"][special], unmasked[special])
    ordinary = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
    assert set(batch["input_ids"][batch["input_ids"] != unmasked].tolist()) == ordinary | {tokenizer.mask_token_id}


def test_masks_depend_on_seed_epoch_and_row_and_not_on_the_loader(tokenizer):
    dataset = StreamingMLMDataset(tokenizer, 32, dataset=table(texts(40)))
    persistent = DataLoader(dataset, 7, num_workers=2, persistent_workers=True, collate_fn=plain, timeout=60)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append(plain(dataset))
        assert [item for batch in persistent for item in batch] == epochs[-1]
        assert plain(dataset.__getitems__([31, 2, 17])) == [epochs[-1][row] for row in (31, 2, 17)]
    assert epochs[0] != epochs[1]
    assert plain(StreamingMLMDataset(tokenizer, 32, batch_size=3, dataset=table(texts(40)))) == epochs[0]
    assert plain(StreamingMLMDataset(tokenizer, 32, dataset=table(texts(40)), seed=1)) not in epochs


def test_fixed_masks_ignore_the_epoch_and_leave_the_original_alone(tokenizer):
    fresh = StreamingMLMDataset(tokenizer, 32, dataset=table(texts(40)))
    expected = plain(fresh)
    for fixed in (
        fresh.with_fixed_masks(),
        StreamingMLMDataset(tokenizer, 32, dataset=table(texts(40)), fixed_masks=True),
    ):
        fixed.set_epoch(5)
        assert plain(fixed) == expected
    assert fresh.epoch == 0 and not fresh.fixed_masks


def test_the_rate_follows_its_schedule_within_and_between_epochs(tokenizer):
    schedule = {"final_mlm_probability": 0.1, "schedule_rows": 2000}
    dataset = StreamingMLMDataset(tokenizer, 66, 0.5, dataset=table(["the cat " * 40] * 1000), **schedule)
    shares = []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        labels = default_collate(dataset.__getitems__(list(EpochSampler(dataset, 0))))["labels"]
        shares += (labels[:, 1:-1] != -100).reshape(2, -1).float().mean(dim=1).tolist()
    assert np.allclose(shares, [0.45, 0.35, 0.25, 0.15, 0.1, 0.1], atol=0.01)


@pytest.mark.parametrize("name", [BERT, MODERNBERT, XLMR])
@pytest.mark.slow(every=3)
def test_whole_words_are_chosen_together_and_apart_from_each_other(name):
    """The words are taken from the tokenizer's character offsets, which the masking never sees."""
    tokenizer = hub_tokenizer(name)
    words = [
        "Unbelievably",
        " antidisestablishmentarianism",
        ",",
        " naïveté",
        " Достопримечательность",
        " of",
        " 饕",
        "龘",
    ]
    words += ["中", " xylophones"]
    text, ends = "".join(words), np.cumsum([len(word) for word in words])
    offsets = tokenizer(text, return_offsets_mapping=True)
    labels = whole(StreamingMLMDataset(tokenizer, 96, 0.5, dataset=table([text] * 64), whole_word_masking=True))[
        "labels"
    ]
    columns = [
        (int(np.searchsorted(ends, max(stop, start + 1))), column)
        for column, (start, stop) in enumerate(offsets.offset_mapping)
        if offsets.input_ids[column] not in tokenizer.all_special_ids and text[start:stop].strip()
    ]
    patterns = [
        {tuple((labels[:, column] != -100).tolist()) for _, column in tokens}
        for _, tokens in groupby(columns, key=lambda pair: pair[0])
    ]
    assert len(columns) > len(patterns) + 8
    assert [len(pattern) for pattern in patterns] == [1] * len(patterns)
    assert len(set.union(*patterns)) == len(patterns) >= 8
