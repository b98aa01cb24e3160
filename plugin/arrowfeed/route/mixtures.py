"""Loads the list of entries by which a user gives a mixture."""

from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import warn
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.engine.load import stream_data
from arrowfeed.planning.entries import LOADING, MIXING, MixtureEntry, aliases_of, checked_entry, load_entry, weights_of
from arrowfeed.planning.parts import MixedSource
from arrowfeed.route.kinds import Kind
from arrowfeed.route.request import Mixture
from arrowfeed.settings.resolved import Settings


def is_entry_list(data: Any, settings: Settings) -> bool:
    """Return whether this is a list of entries. Trainers also take a list of rows."""
    if not isinstance(data, list | tuple) or settings.skip_prepare_dataset:
        return False
    first = next((item for item in data if not isinstance(item, str)), None)
    if isinstance(first, dict):
        is_row = not first.keys().isdisjoint((*PART_COLUMNS, settings.dataset_text_field))
        return not is_row and not first.keys().isdisjoint(("path", *MIXING))
    return isinstance(first, Dataset | IterableDataset)


def load_mixture(
    given: Any, kind: Kind, settings: Settings, *, streaming: bool = False, where: str = "the mixture"
) -> Mixture:
    entries = _without_weightless(checked_entries(given, kind, where), where)
    shares, fractions = (weights_of(list(entries.values()), key) for key in ("share", "fraction"))
    if shares and fractions:
        raise ValueError("A mixture takes either `share` or TRL's `fraction`, which counts rows. Keep one of them.")
    written = [entry.get("share") or 0 for entry in entries.values()]
    if shares and abs(sum(written) - 1) > 0.011 and max(written) < 1:
        warn(f"The shares do not add up to 1, so they count as {[round(share, 3) for share in shares]}.")
    sources = []
    for number, (alias, entry) in enumerate(entries.items()):
        own = {name: entry[name] for name in kind.source_settings if entry.get(name) is not None}
        if "dataset_columns" in entry:  # None turns the config's mapping off.
            own["dataset_columns"] = entry["dataset_columns"]
        policy = own.get("on_bad_row", settings.on_bad_row)
        read: Any = partial(stream_data, on_bad_row=policy) if streaming else settings.loader(policy)
        dataset = load_entry(entry, read, streaming=streaming)
        share, repeats = shares[number] if shares else None, entry.get("max_repeats") or 1
        mixing: dict[str, Any] = {"share": share, "max_repeats": repeats, "loss_weight": entry.get("loss_weight") or 1}
        sources.append(MixedSource(alias=alias, dataset=dataset, settings=own, **mixing))
    return Mixture(sources=tuple(sources), fractions=tuple(fractions) if fractions else None)


def _without_weightless(entries: dict[str, MixtureEntry], where: str) -> dict[str, MixtureEntry]:
    kept = {alias: entry for alias, entry in entries.items() if entry.get("loss_weight") != 0}
    if not kept:
        raise ValueError(f"Every `loss_weight` of {where} is 0, so nothing would be trained. Raise one.")
    if left_out := [alias for alias in entries if alias not in kept]:
        warn(f"The loss_weight of {', '.join(map(repr, left_out))} is 0, so {where} is made of its other sources.")
    return kept


def checked_entries(given: Any, kind: Kind, where: str) -> dict[str, MixtureEntry]:
    """Return the entries by their aliases."""
    if not (isinstance(given, list | tuple) and given):
        raise ValueError(f"{where} must be a list, with a line such as `- path: data.jsonl` for each source.")
    known = (*LOADING, *MIXING, *kind.source_settings)
    entries = [checked_entry(each, known, f"entry {number} of {where}") for number, each in enumerate(given, 1)]
    return dict(zip(aliases_of(entries), entries, strict=True))
