"""`--format messages`: the rows that a preparation has chosen, untokenized, as JSON Lines for other tools.

The rows are read twice, a few MB at a time. The first pass refuses what cannot be written, and finds what decides the
shape of each file. The second writes them in the order in which they were drawn.
"""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import Features, Json, List, Value

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.plain.check import name_what_is_not_said
from arrowfeed.plain.folder import PlainConfig, check_plain_destination, publish_files, scratch_for
from arrowfeed.plain.sets import JsonLines, PlainLayout, PlainSet, RowGroup
from arrowfeed.plain.sources import Form, RowFindings
from arrowfeed.planning.parts import SourceJob

_DIALECTS = ("trl", "openai")
_TRLS_DEFAULTS = {
    "truncation_mode": "keep_start",
    "packing": False,
    "eval_packing": None,
    "chat_template_path": None,
    "eos_token": None,
}


def check_dialect(dialect: str) -> None:
    if dialect not in _DIALECTS:
        raise ValueError(f"The dialect is {dialect!r}, but must be {' or '.join(_DIALECTS)}.")


def write_messages(prepared: Any, splits: Mapping[str, Sequence[str]], folder: Path, dialect: str) -> list[str]:
    """Write each split, which is some of the prepared sets. Return lines that say what the files hold."""
    check_dialect(dialect)
    _check_that_it_can_be_said(prepared)
    check_plain_destination(folder)
    sets = {name: PlainSet(plan, prepared, dialect) for name, plan in prepared.plans.items()}
    findings: defaultdict[Form, RowFindings] = defaultdict(RowFindings)
    of_training = RowFindings()
    for name, chosen in sets.items():
        for form, found in chain.from_iterable(chosen.each(_findings, "Checking")):
            findings[form] |= found
            if name == "train":
                of_training |= found
    layout = PlainLayout(findings, dialect)

    files: dict[tuple[str, Form], _File] = {}
    with scratch_for(folder) as scratch:
        for split, names in splits.items():
            sources = [source for name in names for source in sets[name].sources]
            has_several = len({layout.form_of(source.form) for source in sources}) > 1
            for lines in chain.from_iterable(sets[name].each(layout.lines, "Writing") for name in names):
                for form, own in lines.items():
                    name = f"{split}-{layout.names[form]}.jsonl" if has_several else f"{split}.jsonl"
                    files.setdefault((split, form), _File(scratch / name)).append(own)
        configs = _configs(files, layout, prepared)
        publish_files(scratch, folder, configs, [file.path.name for file in reversed(files.values())])

    for file in (file for file in files.values() if file.misread):
        warn(
            f"`datasets.load_dataset` will change a number in a message of {file.misread:,} rows of {file.path.name}, "
            "as it reads 0.7 as 0.7000000000000001. The file has it exactly, and `arrowfeed.load_data` reads it so."
        )
    if len(trained := [file.path.name for (split, _), file in files.items() if split == next(iter(splits))]) > 1:
        warn(
            f"The training set is in {' and '.join(trained)}, because its rows differ in their shape or their loss. "
            "Stock TRL reads one of those in a run. With as_chat=True and assistant_only_loss=True, prompts and chats "
            "fit in one file, and a prepared folder holds any mixture."
        )
    name_what_is_not_said(sets["train"], of_training, layout, prepared)
    return [
        f"{file.path.name}: {file.rows:,} rows, for TRL with {_in_words(_settings_for_trl(form, prepared))}"
        if dialect == "trl"
        else f"{file.path.name}: {file.rows:,} rows"
        for (_, form), file in files.items()
    ]


def _check_that_it_can_be_said(prepared: Any) -> None:
    if count := prepared.report.weighted:
        raise DataError(
            f"{count:,} rows have a weight other than 0 and 1, on a message, the row or its source, and plain rows "
            "would be trained without it. Leave those weights out, or use max_repeats in the place of loss_weight."
        )
    for name, plan in prepared.plans.items():
        report = prepared.reports[name]
        if report.path == "host":
            raise ValueError(
                f"Only arrowfeed's own preparation cleans rows, and it is not used for the {name} dataset "
                f"({report.reason})."
            )
        if plan is None or any(map(_is_tokenized, plan.parts)):
            raise DataError(f"The {name} dataset is tokenized, so it has no messages to write. Give the source data.")
        if IMAGE_REFS in prepared.datasets[name].column_names:
            raise DataError(f"The {name} dataset has images, which are not written as messages. Use a prepared folder.")


def _is_tokenized(part: SourceJob) -> bool:
    shape = part.job.shape
    return getattr(shape, "sides", [shape])[0].kind == "tokenized"


def _findings(groups: list[RowGroup]) -> list[tuple[Form, RowFindings]]:
    return [(source.form, source.findings(rows)) for source, rows, _ in groups]


@dataclass
class _File:
    path: Path
    rows: int = 0
    misread: int = 0
    has_only_text: bool = True
    keys: frozenset[str] = frozenset()

    def append(self, lines: JsonLines) -> None:
        with self.path.open("ab") as file:
            file.writelines(lines.texts)
        self.rows += len(lines.texts)
        self.misread += lines.misread
        self.has_only_text &= lines.has_only_text
        self.keys |= lines.keys


def _configs(files: Mapping[tuple[str, Form], _File], layout: PlainLayout, prepared: Any) -> list[PlainConfig]:
    """No config is the default if none has the whole training set, so that a part is never taken for it."""
    train = next(iter(files))[0]
    trained = [form for split, form in files if split == train]
    configs = []
    for form in dict.fromkeys(form for _, form in files):
        own = {split: file for (split, other), file in files.items() if other == form}
        config = PlainConfig(
            name="default" if trained == [form] else layout.names[form],
            files={split: file.path.name for split, file in own.items()},
            features=_features(form, list(own.values()), prepared, layout.dialect),
            settings=_settings_for_trl(form, prepared),
        )
        configs.append(config)
    return configs


def _features(form: Form, files: Sequence[_File], prepared: Any, dialect: str) -> Features:
    """Without them, `datasets` would take the types from the first rows, and pad each message with null keys."""
    text = Value("string")
    message = {"role": text, "content": text} if all(file.has_only_text for file in files) else Json()
    features = {name: List(message) if form.is_chat else text for name in form.columns}
    known = {"margin": Value("float64")} if prepared.kind == "reward" else {}
    if form.is_chat and form.columns != ("prompt",):
        known |= {"tools": List(Json()) if dialect == "openai" else text, "chat_template_kwargs": Json()}
    if "label" in form.columns:
        features["label"] = Value("bool")
    inputs = [part.inputs.dataset for plan in prepared.plans.values() for part in plan.parts]
    given = ChainMap(known, *(dataset.features for dataset in (*prepared.datasets.values(), *inputs)))
    others = sorted({name for file in files for name in file.keys} - features.keys())
    return Features(features | {name: given[name] for name in others})


def _settings_for_trl(form: Form, prepared: Any) -> dict[str, Any]:
    """Rows are written whole, so these include how they are cut. Packing decides whether long ones lose their end."""
    args = prepared.args
    settings = {"max_length": args.max_length} if hasattr(args, "max_length") else {}
    for name, default in _TRLS_DEFAULTS.items():
        if (value := getattr(args, name, default)) != default:
            settings[name] = value
    if settings.get("packing") or settings.get("eval_packing"):
        settings["packing_strategy"] = args.packing_strategy
    losses = {"assistant_only_loss": form.assistant_only_loss, "completion_only_loss": form.completion_only_loss}
    return settings | {name: value for name, value in losses.items() if value is not None}


def _in_words(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items()) or "its defaults"
