import pytest
import torch

from arrowfeed.training.eagle3.decoding import speculative_decode
from tests.training.eagle3.tiny import packed_lesson, tiny_model, tiny_pair

PROMPT = [5, 17, 80, 33, 9]
STEPS, LENGTH = 3, 40


def greedy(target):
    """The target's own output, each token from a fresh pass over the whole text."""
    ids = list(PROMPT)
    for _ in range(LENGTH):
        ids.append(int(target.model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids


def half_trained_pair(model):
    """A draft that has partly learned the target's answer, so that rounds of every length occur."""
    target, draft = tiny_pair(model, draft_vocab_size=180)
    ids = greedy(target)
    targets = packed_lesson(target, [(torch.tensor(ids), torch.arange(len(ids)) >= len(PROMPT))])
    optimizer = torch.optim.Adam(draft.parameters(), 5e-3)
    for _ in range(100):
        optimizer.zero_grad()
        loss, scores = draft(targets, [1.0] * STEPS)
        if scores.hits.float().mean() > 0.6:
            return target, draft, ids, scores.hits
        loss.backward()
        optimizer.step()
    raise AssertionError("the draft did not learn")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 6}),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 4}),
    ],
)
def test_output_is_the_targets_own_and_rounds_are_as_long_as_training_predicts(family, settings):
    target, draft, ids, hits = half_trained_pair(tiny_model(family, **settings))
    decoded = speculative_decode(target, draft, PROMPT, steps=STEPS, max_new_tokens=LENGTH, stop=())
    assert decoded.tokens == ids[len(PROMPT) :]

    expected, last = [], 0
    while last < LENGTH - 1:
        accepted = 0
        while accepted < min(STEPS, LENGTH - last - 2) and hits[accepted, last + accepted]:
            accepted += 1
        expected.append(accepted + 1)
        last += accepted + 1
    assert decoded.round_lengths == expected
    assert {1, STEPS + 1} <= set(expected)


def test_decoding_ends_at_a_stop_token_even_inside_an_accepted_chain():
    target, draft, ids, _ = half_trained_pair(tiny_model())
    answer = ids[len(PROMPT) :]
    for stop in set(answer[:12]):
        decoded = speculative_decode(target, draft, PROMPT, steps=STEPS, max_new_tokens=LENGTH, stop={stop})
        assert decoded.tokens == answer[: answer.index(stop) + 1]
