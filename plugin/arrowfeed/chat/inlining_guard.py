"""Decides, for each batch, whether a template's inlined code may run in the place of plain Jinja.

Both run on a sample that holds every kind of message in the batch, and must give the same text and the same spans.
The sample is the start of a few rows, however large the batch is. After one difference, the template stays plain.
"""

from collections.abc import Sequence

import numpy as np

from arrowfeed.chat import kernels
from arrowfeed.chat.bound import BoundTemplate, Goal
from arrowfeed.chat.kernels import Column
from arrowfeed.chat.marks import Part
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations

ENOUGH_MESSAGES = 200
"""For fewer, the comparison would cost what inlining saves."""
_SAMPLED_MESSAGES = 16


def inlining_is_exact(conversations: Conversations, bounds: Sequence[BoundTemplate], goal: Goal) -> bool:
    """Compare the two on a sample of these rows. `bounds` has the template of each row."""
    for template in dict.fromkeys(bound.template for bound in bounds):
        rows = np.flatnonzero([bound.template is template for bound in bounds])
        own = conversations if len(rows) == len(bounds) else conversations.take(rows)
        for row, length in _sample(own, template.markers).items():
            bound, sampled = bounds[rows[row]], own.take(np.array([row]), np.array([length]))
            if template.failed_guard or _parts(bound.inlined, sampled, goal) != _parts(bound, sampled, goal):
                template.failed_guard = True
                return False
    return True


def _sample(conversations: Conversations, markers: Sequence[str]) -> dict[int, int]:
    """Return some rows, each with the number of its messages to render. They hold the first message of each kind."""
    contents, owners = Column.of(conversations.contents), conversations.owners
    traits = [kernels.has_text(contents), *(kernels.contains(contents, marker) for marker in markers)]
    traits += [is_valid(column) for column in (conversations.reasoning, conversations.extras) if column is not None]
    if conversations.tools is not None:
        traits.append(is_valid(conversations.tools)[owners])
    kinds = conversations.roles.dictionary_encode().indices.to_numpy().astype(np.int64)
    for trait in traits:
        kinds = 2 * kinds + trait
    sample = {}
    for place in np.sort(np.unique(kinds, return_index=True)[1]).tolist():
        row = int(owners[place])
        start, stop = conversations.offsets[row : row + 2].tolist()
        sample[row] = min(stop, place + _SAMPLED_MESSAGES) - start
    return sample


def _parts(bound: BoundTemplate, conversations: Conversations, goal: Goal) -> list[Part] | None:
    """Render the only row. Return None if the template refuses it."""
    try:
        return bound.parts(conversations.tools_of(0), conversations.messages(0), goal)
    except Exception:
        return None
