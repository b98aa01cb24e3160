"""Greedy speculative decoding of one prompt, to measure how many tokens a draft gets accepted.

Each round the draft proposes a chain of tokens and the target checks them in one forward pass. Only the target's own
choices are emitted, so the output is the target's greedy output whatever the draft does.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arrowfeed.training.eagle3.attention import CachedAttention
from arrowfeed.training.eagle3.model import Eagle3Draft
from arrowfeed.training.eagle3.target import Target, TargetSequence


class Decoded(NamedTuple):
    tokens: list[int]
    round_lengths: list[int]
    """Tokens emitted by each round: the accepted ones and one of the target's. The first token precedes all rounds."""


@torch.no_grad()
def speculative_decode(
    target: Target, draft: Eagle3Draft, prompt: Sequence[int], *, steps: int, max_new_tokens: int, stop: Collection[int]
) -> Decoded:
    sequence, proposer = TargetSequence(target), _Proposer(target, draft)
    features, last = sequence.extend(list(prompt))
    tokens = target.logits(last[-1:]).argmax(-1).tolist()
    following = [*prompt[1:], *tokens]
    round_lengths = []
    while len(tokens) < max_new_tokens and tokens[-1] not in stop:
        proposal = proposer.propose(features, following, min(steps, max_new_tokens - len(tokens) - 1))
        features, last = sequence.extend([tokens[-1], *proposal])
        following = _emitted(proposal, target.logits(last).argmax(-1).tolist(), stop)
        features = features[: len(following)]
        sequence.take_back(len(proposal) + 1 - len(following))
        tokens += following
        round_lengths.append(len(following))
    return Decoded(tokens, round_lengths)


def prompt_of(row: Mapping[str, list[int]]) -> list[int]:
    """A prepared row up to its first trained token. Of a row that is trained from the start, the first half."""
    return row["input_ids"][: row["loss_mask"].index(1) or (len(row["input_ids"]) + 1) // 2]


def _emitted(proposal: list[int], choices: list[int], stop: Collection[int]) -> list[int]:
    """The target's choices up to and including the first that ends the text or that the draft missed."""
    count = 0
    while count < len(proposal) and proposal[count] == choices[count] and choices[count] not in stop:
        count += 1
    return choices[: count + 1]


class _Proposer:
    def __init__(self, target: Target, draft: Eagle3Draft) -> None:
        self.target, self.draft = target, draft
        self.verified = CachedAttention()
        self.slots = 0

    def propose(self, features: Tensor, following: list[int], count: int) -> list[int]:
        """Read newly verified slots, each a token's features and the token that followed it, then guess onward."""
        positions = torch.arange(self.slots, self.slots + len(following), device=features.device)
        self.slots += len(following)
        state = self._step(following, self.draft.project(features), positions, self.verified)[-1:]
        # Guesses go to a copy: once accepted, a slot is read again from the target's real features.
        guessed = copy.copy(self.verified)
        proposal: list[int] = []
        for step in range(count):
            if step:
                state = self._step(proposal[-1:], state, positions[-1:] + step, guessed)
            proposal.append(int(self.draft.target_tokens[self.draft.logits(state).argmax()]))
        return proposal

    def _step(self, tokens: list[int], states: Tensor, positions: Tensor, attend: CachedAttention) -> Tensor:
        return self.draft.step(self.target.embed(positions.new_tensor(tokens)), states, positions, attend)
