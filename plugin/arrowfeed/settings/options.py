"""The settings that arrowfeed adds to a trainer's config.

arrowfeed's own configs inherit them as fields. A stock config carries them in `dataset_kwargs`, or as attributes.
A field that a user's own config class declares is the user's, whatever its name.
"""

import copy
import difflib
import inspect
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, TypeVar

from arrowfeed.core.errors import warn
from arrowfeed.engine.executor import EXECUTORS
from arrowfeed.engine.job import BAD_ROW_POLICIES
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.io.files import local_path
from arrowfeed.settings.templates import locate_shipped_template

Options = TypeVar("Options", bound="MixOptions")

IMPLY_ASSISTANT_ONLY = ("split_turns", "last_turn_only")
TOO_LONG_POLICIES = ("truncate", "drop", "error")
SHARE_UNITS = ("tokens", "trained_tokens", "rows")
AS_CHAT = "Train a plain prompt and its answer as a user's and an assistant's turn."


def setting(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


def switch(help: str) -> Any:
    """Declare a setting that is "auto" by default. Its flag without a value means true."""
    return field(default="auto", metadata={"help": help, "nargs": "?", "const": "true"})


@dataclass
class MixOptions:
    """Which rows of its sources the training set has."""

    share_of: str = setting("tokens", "What the shares of a mixture count.", SHARE_UNITS)
    total_tokens: float | None = setting(None, "The size of the training set. By default the most that shares allow.")
    test_split_size: float | None = setting(None, "The share or number of rows that are held out for evaluation.")
    dedup: str = setting("off", "Remove rows that repeat an earlier one: exact, near or off.")
    dedup_threshold: float = setting(0.8, "The similarity from which dedup=near takes two rows for the same.")
    decontaminate: list[str] | None = setting(None, "Benchmarks. Rows that contain one of their questions are removed.")

    def __post_init__(self) -> None:
        self.dedup = self.dedup or "off"  # YAML reads `off` as false.
        check_choice("share_of", self.share_of, SHARE_UNITS)
        check_choice("dedup", self.dedup, ("off", "exact", "near"))
        if self.total_tokens is not None:
            self.total_tokens = round(_within("total_tokens", self.total_tokens, 1, 2**62, "a number of tokens"))
        self.dedup_threshold = _within("dedup_threshold", self.dedup_threshold, 0.5, 1, "between 0.5 and 1")
        expected = "a share below 1, or a whole number of rows"
        size = _within("test_split_size", self.test_split_size or 0, 0, 2**62, expected)
        if size > 1 and size % 1:
            raise ValueError(f"`test_split_size` is {size}, but must be {expected}. For {size}%, give {size / 100:g}.")
        self.test_split_size = (size if size < 1 else round(size)) or None
        if self.decontaminate is not None:
            named = self.decontaminate if isinstance(self.decontaminate, list | tuple) else [self.decontaminate]
            self.decontaminate = [str(each) if isinstance(each, os.PathLike) else each for each in named]
        if hasattr(super(), "__post_init__"):
            super().__post_init__()  # type: ignore[misc]

    def asked(self) -> dict[str, Any]:
        """The settings that are not at their defaults, as JSON values."""
        values = {name: value for name, default in NO_MIXING.items() if (value := getattr(self, name)) != default}
        return json.loads(json.dumps(values, default=str))

    def to_dict(self) -> dict[str, Any]:
        """A config's is logged as JSON, which a benchmark that is a Dataset is not."""
        return super().to_dict() | {"decontaminate": self.asked().get("decontaminate")}  # type: ignore[misc]

    @property
    def change_rows(self) -> bool:
        return bool(self.total_tokens or self.decontaminate) or self.need_all_rows

    @property
    def need_all_rows(self) -> bool:
        return bool(self.test_split_size) or self.dedup != "off"


@dataclass
class PrepareOptions(MixOptions):
    """For every trainer."""

    on_bad_row: str = setting("error", "Stop at a row that cannot be used, or skip and list it.", BAD_ROW_POLICIES)
    prepare_cache_dir: str | None = setting(
        None, "The folder or URL where prepared data is kept. Overrides ARROWFEED_CACHE."
    )
    executor: str = setting(
        "auto", "Prepare on threads, in worker processes, in whichever is sooner, or on Ray.", EXECUTORS
    )
    print_report: bool = setting(True, "Print what the preparation did.")

    def __post_init__(self) -> None:
        check_choice("on_bad_row", self.on_bad_row, BAD_ROW_POLICIES)
        check_choice("executor", self.executor, EXECUTORS)
        if "://" in str(folder := getattr(self, "output_dir", None)):
            vars(self)["output_dir"] = str(local_path(folder, "output_dir"))
        super().__post_init__()


@dataclass
class TRLOptions(PrepareOptions):
    """For TRL's trainers."""

    fast_prepare: bool = setting(True, "False gives stock TRL's preparation.")
    dataset_columns: dict[str, str] | str | None = setting(
        None, "Your column for each part of an example, as in prompt=question,completion=answer."
    )
    as_chat: bool = setting(False, AS_CHAT)
    fold_batches: str = setting("auto", "Compute each distinct prefix token of a batch once: auto, true or false.")
    balance_ranks: bool = setting(False, "Deal each step's examples so that all ranks have about the same work.")
    max_batch_tokens: int | None = setting(
        None, "The most tokens that one forward pass computes. Each optimizer step keeps its examples."
    )
    keep_columns: list[str] | None = setting(None, "Your columns that reach `compute_loss` for each example.")
    record_examples: bool = setting(True, "Write each step's examples and their losses to `examples` in output_dir.")
    image_dir: str | None = setting(None, "The folder or URL at which images' paths start. By default the data file's.")
    fetch_images: bool = setting(False, "Read the images that the data names by a web address.")

    def __post_init__(self) -> None:
        self.fold_batches = check_switch("fold_batches", self.fold_batches)
        self.max_batch_tokens = check_budget(self.max_batch_tokens)
        for name in ("fast_prepare", "as_chat", "balance_ranks", "record_examples", "fetch_images"):
            if not isinstance(value := getattr(self, name, False), bool):
                raise ValueError(f"`{name}` is {value!r}, but must be True or False.")
        self.keep_columns = column_names(self.keep_columns)
        self.dataset_columns, self.image_dir = self.columns, self.image_dir and str(self.image_dir)
        locate_shipped_template(self)
        super().__post_init__()

    @property
    def columns(self) -> dict[str, str] | None:
        return column_mapping(self.dataset_columns)


@dataclass
class SFTOptions(TRLOptions):
    on_too_long: str = setting("truncate", "What to do with an example longer than max_length.", TOO_LONG_POLICIES)
    last_turn_only: bool = setting(False, "Train on the last assistant turn alone. Implies assistant_only_loss.")
    check_packing: bool = setting(True, "Refuse to pack for a model in which packed documents see each other.")
    split_turns: str = switch(
        "Train each assistant turn in the context that it has at inference: auto (where the template would drop "
        "earlier reasoning), true (always, which implies assistant_only_loss) or false.",
    )
    tree_rows: str = switch(
        "Hold each distinct prefix once: auto (within a split conversation), true (also between them) or false."
    )
    max_images: int | None = setting(None, "The most images in a row, packed or not.")

    def __post_init__(self) -> None:
        check_choice("on_too_long", self.on_too_long, TOO_LONG_POLICIES)
        self.split_turns = check_switch("split_turns", self.split_turns)
        self.tree_rows = check_switch("tree_rows", self.tree_rows)
        if self.max_images is not None:
            self.max_images = int(_within("max_images", self.max_images, 1, 2**31, "a number of at least 1"))
        super().__post_init__()


NO_MIXING = {item.name: item.default for item in fields(MixOptions)}


def without_split_flag(config: type[Options]) -> type[Options]:
    """The config still takes `test_split_size`, but a user's parser makes no flag of it.

    TRL's scripts parse a config beside their DatasetMixtureConfig, which has that flag already.
    """
    declared = config.__dataclass_fields__
    declared["test_split_size"] = copy.copy(declared["test_split_size"])
    declared["test_split_size"].init = False
    return config


def warn_of_mistyped_keys(config: Any) -> None:
    """Other keys of `dataset_kwargs` may be TRL's or a user's, so only those close to a setting get a warning."""
    known = [item.name for item in fields(SFTOptions)]
    for name in (getattr(config, "dataset_kwargs", None) or {}).keys() - known:
        for close in difflib.get_close_matches(str(name), known, n=1, cutoff=0.8):
            warn(f"`dataset_kwargs` has {name!r}, which is not a setting. Did you mean {close!r}?")


def is_on(value: Any) -> bool:
    """`split_turns="auto"` leaves the loss as it is, so it does not count."""
    return bool(value) and str(value).lower() not in ("auto", "false")


def entry_settings(entry: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Return what a mixture's entry changes. Turning `assistant_only_loss` off also resets what implies it."""
    implying = [name for name in IMPLY_ASSISTANT_ONLY if is_on(read_setting(config, name, False))]
    implied = {name: getattr(SFTOptions, name) for name in implying if entry.get("assistant_only_loss") is False}
    return {**implied, **entry}


def read_setting(args: Any, name: str, default: Any) -> Any:
    given = getattr(args, "dataset_kwargs", None) or {}
    if name in given:
        return given[name]
    return default if is_users_field(args.__class__, name) else getattr(args, name, default)


def with_settings(args: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of the config that has these settings, which may be TRL's or arrowfeed's."""
    own = copy.copy(args)
    given = {
        name: value for name, value in (getattr(args, "dataset_kwargs", None) or {}).items() if name not in settings
    }
    for name, value in settings.items():
        if is_users_field(args.__class__, name):
            given[name] = value
        else:
            vars(own)[name] = value
    if given or getattr(args, "dataset_kwargs", None):
        own.dataset_kwargs = given
    return own


@lru_cache(maxsize=1024)
def is_users_field(config_type: type, name: str) -> bool:
    """Return whether a user's class declares this name, and no class of arrowfeed's or TRL's that it derives from."""
    if name == "fast_prepare":  # A config asks for arrowfeed by it, and a field gives it a flag.
        return False
    packages = {base.__module__.partition(".")[0] for base in config_type.__mro__ if name in _declared_by(base)}
    return bool(packages) and packages.isdisjoint(("arrowfeed", "trl", "transformers"))


@lru_cache(maxsize=64)
def _declared_by(config_type: type) -> frozenset[str]:
    own = vars(config_type)
    constructor = own.get("__init__")
    return frozenset((*own, *(inspect.signature(constructor).parameters if inspect.isfunction(constructor) else ())))


def tell(args: Any, message: Any) -> None:
    """Print a report, or a line of one, on the first rank."""
    # The tasks of a Slurm job may have no process group, and then each has the `process_index` 0.
    is_first = Peers().rank == 0 and getattr(args, "process_index", 0) == 0
    if is_first and read_setting(args, "print_report", True):
        print(message, file=sys.stderr)


def publish(reports: dict[str, Report], report: Report, name: str, args: Any) -> None:
    """Keep a report and print it. A dataset that has its own keeps the name under which that was first shown."""
    if any(report is shown for shown in reports.values()):
        return
    report.name = "eval_train" if name == "train" and "train" in reports else name
    reports[report.name] = report
    tell(args, report)


def check_switch(name: str, value: Any) -> Any:
    """A flag gives it as text."""
    values = {"auto": "auto", "true": True, "false": False}
    if str(value).lower() not in values:
        raise ValueError(f'`{name}` is {value!r}, but must be "auto", True or False.')
    return values[str(value).lower()]


def check_budget(value: Any) -> int | None:
    if value is None:
        return None
    expected = "a positive whole number of tokens, or None for no limit"
    budget = _within("max_batch_tokens", value, 1, 2**53, expected)
    if budget % 1:
        raise ValueError(f"`max_batch_tokens` is {value!r}, but must be {expected}.")
    return int(budget)


def _within(name: str, value: Any, low: float, high: float, expected: str) -> float:
    with suppress(TypeError, ValueError):
        if low <= float(value) <= high and not isinstance(value, bool):
            return float(value)
    raise ValueError(f"`{name}` is {value!r}, but must be {expected}.")


def check_at_least(options: Any, **least: float) -> None:
    for name, bound in least.items():
        if (value := getattr(options, name)) is None or value < bound:
            raise ValueError(f"`{name}` is {value}, but must be at least {bound}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}, but must be one of {choices}.")


def column_mapping(given: Any) -> dict[str, str] | None:
    """From a dict, its JSON, or `key=column` pairs between commas."""
    mapping = given
    if isinstance(given, str):
        try:
            pairs = (map(str.strip, pair.split("=", 1)) for pair in given.split(","))
            mapping = json.loads(given) if given.lstrip().startswith("{") else dict(map(tuple, pairs))  # type: ignore[arg-type]
        except ValueError:
            mapping = given
    if mapping is None or (isinstance(mapping, dict) and all(isinstance(name, str) for name in mapping.values())):
        return mapping or None
    raise ValueError(
        f"`dataset_columns` is {given!r}, but must name your column for each part, as in "
        '{"prompt": "question", "completion": "answer"} or prompt=question,completion=answer.'
    )


def column_names(given: Any) -> list[str] | None:
    """Read `keep_columns`, which is a list of names or one name."""
    names = [given] if isinstance(given, str) else given
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ValueError(f'`keep_columns` is {given!r}, but must be a list of names, as in ["difficulty"].')
    return list(dict.fromkeys(names)) if names else None


def json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f'`{name}` is {text!r}, but must be a JSON object, as in {{"key": 1}}.')
    return value
