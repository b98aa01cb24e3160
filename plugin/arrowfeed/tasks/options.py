"""The settings that arrowfeed adds to a trainer's config.

arrowfeed's own configs inherit them as fields. A stock config carries them in `dataset_kwargs`, or as attributes.
"""

import json
import sys
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import BAD_ROW_POLICIES, Run
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.engine.store import open_store
from arrowfeed.io.files import local_path
from arrowfeed.tasks.sft import TOO_LONG_POLICIES

Options = TypeVar("Options", bound="PrepareOptions")

IMPLY_ASSISTANT_ONLY = ("split_turns", "last_turn_only")
AS_CHAT = "Train a plain prompt and its answer as a user's and an assistant's turn."


def setting(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


@dataclass
class PrepareOptions:
    """For every trainer."""

    on_bad_row: str = setting("error", "Stop at a row that cannot be used, or skip and list it.", BAD_ROW_POLICIES)
    prepare_cache_dir: str | None = setting(
        None, "The folder or URL where prepared data is kept. Overrides ARROWFEED_CACHE."
    )
    print_report: bool = setting(True, "Print what the preparation did.")

    def __post_init__(self) -> None:
        check_choice("on_bad_row", self.on_bad_row, BAD_ROW_POLICIES)
        if "://" in str(folder := getattr(self, "output_dir", None)):
            vars(self)["output_dir"] = str(local_path(folder, "output_dir"))
        if hasattr(super(), "__post_init__"):
            super().__post_init__()  # type: ignore[misc]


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

    def __post_init__(self) -> None:
        self.fold_batches = check_fold_batches(self.fold_batches)
        for name in ("fast_prepare", "as_chat", "split_turns", "balance_ranks"):
            if not isinstance(value := getattr(self, name, False), bool):
                raise ValueError(f"`{name}` is {value!r}, but must be True or False.")
        self.dataset_columns = self.columns
        super().__post_init__()

    @property
    def columns(self) -> dict[str, str] | None:
        return column_mapping(self.dataset_columns)


@dataclass
class SFTOptions(TRLOptions):
    on_too_long: str = setting("truncate", "What to do with an example longer than max_length.", TOO_LONG_POLICIES)
    last_turn_only: bool = setting(False, "Train on the last assistant turn alone. Implies assistant_only_loss.")
    check_packing: bool = setting(True, "Refuse to pack for a model in which packed documents see each other.")
    split_turns: bool = setting(
        False, "Train each assistant turn in the context that it has at inference. Implies assistant_only_loss."
    )

    def __post_init__(self) -> None:
        check_choice("on_too_long", self.on_too_long, TOO_LONG_POLICIES)
        super().__post_init__()


def options_of(args: Any, kind: type[Options]) -> Options:
    return kind(**{item.name: read_setting(args, item.name, item.default) for item in fields(kind)})


def read_setting(args: Any, name: str, default: Any) -> Any:
    return (getattr(args, "dataset_kwargs", None) or {}).get(name, getattr(args, name, default))


def run_for(args: Any, name: str) -> Run:
    options = options_of(args, PrepareOptions)
    executor = Executor(open_store(options.prepare_cache_dir))
    return Run(
        name=name, on_bad_row=options.on_bad_row, progress=not getattr(args, "disable_tqdm", False), executor=executor
    )


def tell(args: Any, message: Any) -> None:
    """Print a report, or a line of one, on the first rank."""
    if read_setting(args, "print_report", True) and getattr(args, "process_index", Peers().rank) == 0:
        print(message, file=sys.stderr)


def publish(reports: dict[str, Report], report: Report, args: Any) -> None:
    if report.name == "train" and "train" in reports:  # An evaluation set under that key.
        report.name = "eval_train"
    reports[report.name] = report
    tell(args, report)


def check_fold_batches(value: Any) -> Any:
    """A flag gives it as text."""
    values = {"auto": "auto", "true": True, "false": False}
    if str(value).lower() not in values:
        raise ValueError(f'`fold_batches` is {value!r}, but must be "auto", True or False.')
    return values[str(value).lower()]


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
