"""Which of a batch's messages the loss covers."""

import numpy as np

from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations


def answers_in_loss(conversations: Conversations) -> np.ndarray:
    """Which messages are answers that are trained."""
    scored = np.zeros(len(conversations.roles), bool) if conversations.scored is None else conversations.scored
    return scored if conversations.trained is None else scored & conversations.trained


def left_out_in_part(conversations: Conversations) -> np.ndarray:
    """Which messages are answers that are kept out of the loss, wholly or in part."""
    flags, trained = conversations.part_flags, conversations.trained
    left_out = np.zeros(len(conversations.roles), bool) if flags is None else is_valid(flags)
    return left_out if trained is None else left_out | (~trained & conversations.has_role("assistant"))
