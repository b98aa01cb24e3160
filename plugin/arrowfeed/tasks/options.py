"""The settings that arrowfeed adds to a trainer's config.

arrowfeed's own configs inherit them as fields. A stock config carries them in `dataset_kwargs`, or as attributes.
"""

import json
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from arrowfeed.engine.job import BAD_ROW_POLICIES, Run
from arrowfeed.engine.peers import Peers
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
    prepare_cache_dir: str | None = setting(None, "Where prepared data is kept. Overrides ARROWFEED_CACHE.")
    print_report: bool = setting(True, "Print what the preparation did.")

    def __post_init__(self) -> None:
        check_choice("on_bad_row", self.on_bad_row, BAD_ROW_POLICIES)
        if hasattr(super(), "__post_init__"):
            super().__post_init__()  # type: ignore[misc]


@dataclass
class HostOptions(PrepareOptions):
    """For TRL's trainers."""

    fast_prepare: bool = setting(True, "False gives stock TRL's preparation.")
    dataset_columns: dict[str, str] | str | None = setting(
        None, "Your column for each part of an example, as in prompt=question,completion=answer."
    )
    as_chat: bool = setting(False, AS_CHAT)

    def __post_init__(self) -> None:
        for name in ("fast_prepare", "as_chat", "split_turns"):
            if not isinstance(value := getattr(self, name, False), bool):
                raise ValueError(f"`{name}` is {value!r}, but must be True or False.")
        self.dataset_columns = self.columns
        super().__post_init__()

    @property
    def columns(self) -> dict[str, str] | None:
        return column_mapping(self.dataset_columns)


@dataclass
class SFTOptions(HostOptions):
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
    """Every rank must make this call, and do the work inside `with run.peers.together()`."""
    options = options_of(args, PrepareOptions)
    return Run(
        name=name,
        on_bad_row=options.on_bad_row,
        cache_dir=options.prepare_cache_dir,
        progress=args.local_process_index == 0 and not args.disable_tqdm,
        peers=Peers.of_process_group(),
    )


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
