"""A loss is either divided into the right terms for each example, or unknown."""

import pytest
import torch
import torch.nn.functional as F

from arrowfeed.training.example_terms import following_examples, terms_of, unfollowed

PAIRS = 3
IDS = torch.arange(8 * PAIRS).view(2 * PAIRS, 4)
WEIGHTS = torch.tensor([0.5, 3.0, 1e-9])


def log_probs():
    return torch.randn(IDS.shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def followed(loss_of, source, ids=IDS):
    with following_examples(lambda input_ids: {"log_probs": source * 1}, IDS, PAIRS) as model:
        return loss_of(model(input_ids=ids)["log_probs"])


def margins(rows):
    chosen, rejected = rows.sum(1).chunk(2)
    return chosen - rejected


def reordered(rows):
    order = torch.arange(len(rows) // 2).roll(1)
    parts = [margins(rows).index_select(0, part).exp() for part in (order[:1], order[1:])]
    return torch.cat([*parts, torch.zeros(0, device=rows.device)]).nanmean()


def added_in_place(rows):
    loss = 0.0
    loss += -F.logsigmoid(margins(rows)).mean()
    loss += 0.3 * torch.mean(margins(rows) ** 2)
    return loss


KNOWN = {
    "one mean": lambda rows: F.softplus(1 - 2 * margins(rows[:, 1:])).mean(),
    "a mean over both sides": lambda rows: rows.mean(-1).mean() * 2,
    "selected tokens": lambda rows: -rows[torch.arange(4).expand_as(rows) > 1].mean().expand(5).mean(),
    "reordered": reordered,
    "added in place": added_in_place,
}


@pytest.mark.parametrize("name", KNOWN)
def test_losses_and_weighted_gradients_are_those_of_a_loop(name):
    source, loss_of = log_probs(), KNOWN[name]
    loss = followed(loss_of, source)
    alone = torch.stack([loss_of(source[pair::PAIRS]) for pair in range(PAIRS)])

    assert type(unfollowed(loss)) is torch.Tensor and torch.equal(unfollowed(loss), loss_of(source))
    torch.testing.assert_close(terms_of(loss).losses(), alone.detach())
    found, expected = terms_of(loss).weighted(WEIGHTS), (WEIGHTS * alone).mean()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, source) for each in (found, expected)), atol=0, rtol=1e-5)


def swapped_in_place(rows):
    values = margins(rows)
    values[[0, 1]] = values[[1, 0]]
    return values.mean()


def changed_through_a_view(rows):
    values = rows.sum(1)
    values[:PAIRS].add_(values[PAIRS:].flip(0))
    return values.mean()


UNKNOWN = {
    "sorted": lambda rows: margins(rows).sort()[0].mean(),
    "rolled": lambda rows: (margins(rows) - margins(rows).roll(1)).mean(),
    "centred": lambda rows: (margins(rows) - margins(rows).mean()).square().mean(),
    "all against all": lambda rows: (rows.sum(1, keepdim=True) - rows.sum(1)).mean(1).mean(),
    "in two orders": lambda rows: (margins(rows) * margins(rows).index_select(0, torch.tensor([1, 2, 0]))).mean(),
    "one against all": lambda rows: (rows[:1, :] * rows).sum(1).mean(),
    "cut between pairs": lambda rows: rows.sum(1).chunk(3)[1].mean(),
    "summed down": lambda rows: rows.sum(0).mean(),
    "summed": lambda rows: margins(rows).sum(),
    "joined to constants": lambda rows: torch.cat([torch.ones(2), margins(rows)]).mean(),
    "a curve of a mean": lambda rows: margins(rows).mean().exp(),
    "a product of means": lambda rows: margins(rows).mean() * margins(rows).mean(),
    "with a constant": lambda rows: margins(rows).mean() + 1,
    "with an unknown term": lambda rows: margins(rows).mean() + margins(rows).var(),
    "with a scaled term": lambda rows: torch.add(margins(rows).mean(), margins(rows).mean(), alpha=2),
    "swapped in place": swapped_in_place,
    "changed through a view": changed_through_a_view,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_other_loss_is_unknown_and_unchanged(name):
    source = log_probs()
    loss, expected = followed(UNKNOWN[name], source), UNKNOWN[name](source * 1)

    assert terms_of(loss) is None
    assert torch.equal(unfollowed(loss), expected)
    assert torch.equal(*(torch.autograd.grad(each, source)[0] for each in (unfollowed(loss), expected)))


def test_only_a_pass_over_the_batchs_own_rows_is_followed():
    assert terms_of(followed(KNOWN["one mean"], log_probs(), IDS.clone())) is not None
    assert terms_of(followed(KNOWN["one mean"], log_probs(), IDS.flip(0))) is None


def test_no_value_is_read_from_the_device():
    source = torch.empty(IDS.shape, device="meta", requires_grad=True)  # Reading such a tensor raises.
    for loss_of in (added_in_place, reordered):
        terms = terms_of(followed(loss_of, source))
        assert terms.losses().shape == (PAIRS,) and terms.weighted(WEIGHTS).requires_grad
