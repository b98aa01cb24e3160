"""Preference data written back as the plain rows that stock TRL reads."""

from arrowfeed.sources.clean_rows import Row, Spell, clean_rows
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Tokenized
from arrowfeed.sources.preferences import Labelled, Preferred


def clean_preferences(examples: Preferred | Labelled, spell: Spell = Conversations.messages) -> list[Row]:
    """The prompt is explicit, unless no row has a message in it, as in reward data: TRL fails on an empty list."""
    if isinstance(examples, Labelled):
        labelled = zip(clean_rows(examples.answers, spell=spell), examples.labels.tolist(), strict=True)
        return [row | {"label": label} for row, label in labelled]
    pairs = zip(clean_rows(examples.chosen, spell=spell), clean_rows(examples.rejected, spell=spell), strict=True)
    if isinstance(examples.chosen, Tokenized):
        return [{"chosen_ids": chosen["input_ids"], "rejected_ids": other["input_ids"]} for chosen, other in pairs]
    rows = [{"chosen": chosen.pop("completion"), "rejected": other["completion"]} | chosen for chosen, other in pairs]
    if all(row["prompt"] == [] for row in rows):
        return [{name: value for name, value in row.items() if name != "prompt"} for row in rows]
    return rows
