from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset

from arrowfeed import DataError
from arrowfeed.hosts import specforge as draft_dataset
from arrowfeed.trainers import specforge


def random_rows(vocab_size, rows):
    """So few tokens that most counts are tied."""
    rng = np.random.default_rng(rows)
    lengths = rng.integers(1, 12, rows)
    columns = {"input_ids": vocab_size, "loss_mask": 2}
    data = {name: [[rng.integers(0, bound, n).tolist()] for n in lengths] for name, bound in columns.items()}
    return Dataset.from_dict(data).shuffle(0, keep_in_memory=True).with_format("torch")


@pytest.mark.parametrize(("rows", "draft_size"), [(60, 40), (60, 1), (5, 40), (60, 200), (200, 290), (60, 300)])
def test_the_map_is_specforges_with_ties_and_with_too_few_tokens_seen(rows, draft_size, tmp_path, monkeypatch):
    from specforge.data.preprocessing import generate_vocab_mapping_file

    monkeypatch.setattr(draft_dataset, "_ROWS_PER_BATCH", 7)
    arguments = (random_rows(300, rows), 300, draft_size, str(tmp_path))
    ours = torch.load(specforge.generate_vocab_mapping_file(*arguments, "ours"), weights_only=True)
    torch.testing.assert_close(ours, torch.load(generate_vocab_mapping_file(*arguments, "theirs"), weights_only=True))


@pytest.mark.parametrize("draft_size", [10, 90])
def test_the_map_of_a_counter_is_specforges(draft_size):
    from specforge.data.preprocessing import process_token_dict_to_mappings

    counter = Counter(np.random.default_rng(0).integers(0, 100, 80).tolist())
    ours = specforge.process_token_dict_to_mappings(counter, draft_size, 100)
    torch.testing.assert_close(ours, process_token_dict_to_mappings(counter, draft_size, 100))


def test_sizes_that_do_not_fit_the_target_are_explained(tmp_path):
    with pytest.raises(DataError, match="Use the target's own tokenizer"):
        specforge.generate_vocab_mapping_file(random_rows(300, 9), 100, 10, str(tmp_path))
    with pytest.raises(ValueError, match="draft_vocab_size is 301"):
        specforge.generate_vocab_mapping_file(random_rows(300, 9), 300, 301, str(tmp_path))
