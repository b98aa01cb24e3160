"""What the training commands share: TRL's flags and YAML, and data from local files or the Hub."""

import difflib
import textwrap
from collections.abc import Iterable
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, NoReturn

from arrowfeed.cli.missing_files import SETTINGS, refuse_missing_files
from arrowfeed.core.errors import printable
from arrowfeed.engine.peers import Peers, set_patience
from arrowfeed.settings.written import mark_written

_SPLIT = "test_split_size"
_AXOLOTLS = ("base_model", "sequence_len", "sample_packing", "micro_batch_size", "train_on_inputs", "val_set_size")
_WITHOUT_WEIGHTS = ("inspect", "prepare", "compare")
_HELP = """\
usage: arrowfeed {command} [--config FILE.yaml] [--FLAG VALUE ...]

{about}

example:
{example}

Any flag can be a key of the YAML file instead, and a flag overrides its key. --help-all lists every flag."""


def help_if_asked(argv: list[str], text: str) -> None:
    """Answers before any slow import."""
    if not argv or "--help" in argv or "-h" in argv:
        print(text)
        raise SystemExit(0 if argv else 2)


def usage(command: str, about: str, example: str) -> str:
    """The text for `help_if_asked`."""
    return _HELP.format(command=command, about=about.strip(), example=textwrap.indent(example.strip(), "  "))


def check_early(command: str, argv: list[str]) -> None:
    """Raise for the mistakes that can be found without a slow import."""
    file = take_flag(argv, "--config")[0]
    config = {} if file is None else _read_config(file)
    if Peers().size == 1:  # A rank that left now would keep the others waiting, so `parse` checks for ranks.
        flags = {name: value for name in SETTINGS if (value := take_flag(argv, f"--{name}")[0]) is not None}
        refuse_missing_files(config | flags, trains=not command.startswith(_WITHOUT_WEIGHTS))


def parse(argv: list[str], command: str, *dataclass_types: Any) -> tuple[Any, ...]:
    """An instance of each dataclass, from flags and `--config`. An unknown flag or key is an error."""
    from trl import TrlParser

    from arrowfeed.settings.options import MixOptions

    # A config has no flag for it, so that it can be parsed beside TRL's DatasetMixtureConfig.
    hidden = [item for each in dataclass_types for item in fields(each) if item.name == _SPLIT and not item.init]
    flags_of_split = [(_SPLIT, float | None, field(default=None, metadata=item.metadata)) for item in hidden]
    dataclass_types = (*dataclass_types, make_dataclass("Split", flags_of_split))

    def fail(message: str) -> NoReturn:
        raise ValueError(f"{message}. `arrowfeed {command} --help-all` lists the flags.")

    parser = TrlParser(dataclass_types, prog=f"arrowfeed {command}", usage="%(prog)s [flags]", allow_abbrev=False)
    parser.error = fail
    if "--help-all" in argv:
        parser.print_help()
        raise SystemExit(0)
    known = [item.name for each in dataclass_types for item in fields(each) if item.init]
    known += [f"no_{item.name}" for each in dataclass_types for item in fields(each) if item.default is True]
    config_file, flags = take_flag(argv, "--config")
    settings = {} if config_file is None else _read_config(config_file)
    if config_file is not None:
        _refuse_unknown([key for key in settings if key not in (*known, "env")], known, config_file, command)
    parser.set_defaults_with_config(**_device_defaults())
    config = [] if config_file is None else ["--config", config_file]
    if config_file is not None:  # So that a required flag may come from the file.
        parser.set_defaults_with_config(**settings)
    if unknown := parser.parse_known_args(flags)[1]:
        if not unknown[0].startswith("-"):
            raise ValueError(f"{unknown[0]!r} belongs to no flag. Put a pattern such as *.jsonl in quotes.")
        _refuse_unknown([unknown[0].partition("=")[0]], [f"--{name}" for name in known], "the command line", command)
    *parsed, split = parser.parse_args_and_config([*config, *flags])
    named = [flag[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for flag in flags if flag[:2] == "--"]
    for args in parsed:
        if isinstance(args, MixOptions):
            mark_written(args, {*settings, *named})
        if hidden and isinstance(args, MixOptions):
            args.test_split_size = MixOptions(**vars(split)).test_split_size
        if hasattr(args, "ddp_timeout"):
            set_patience(args.ddp_timeout)
    with Peers.of_process_group().together():
        given = {name: getattr(args, name) for args in parsed for name in SETTINGS if hasattr(args, name)}
        refuse_missing_files(given, trains=not command.startswith(_WITHOUT_WEIGHTS))
    return tuple(parsed)


def take_flag(argv: list[str], flag: str) -> tuple[str | None, list[str]]:
    """The flag's last value, and the other arguments."""
    value, rest, remaining = None, [], iter(argv)
    for argument in remaining:
        name, joined, text = argument.partition("=")
        if name.replace("-", "_") != flag.replace("-", "_"):
            rest.append(argument)
        elif not (value := text if joined else next(remaining, "")) or value.startswith("--"):
            raise ValueError(f"{flag} needs a value.")
    return value, rest


def _read_config(file: str) -> dict[str, Any]:
    import yaml

    try:
        with Path(file).open("rb") as opened:
            config = yaml.safe_load(opened)
    except FileNotFoundError:
        raise ValueError(
            f"--config is {file!r}, which does not exist. Check the path, which starts from {Path.cwd()}."
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{file} must hold settings as lines of `key: value`.")
    return {str(key): value for key, value in config.items()}


def _refuse_unknown(unknown: Iterable[str], known: list[str], where: str, command: str) -> None:
    for name in unknown:
        close = difflib.get_close_matches(name, known, n=1)
        fix = f"Did you mean {close[0]}?" if close else "--help-all lists the settings."
        if name in _AXOLOTLS:
            fix = "It is one of axolotl's. docs/other-tools.md has its settings beside arrowfeed's."
        elif command in _WITHOUT_WEIGHTS:
            fix += " For another trainer than SFT, give --format."
        elif command.endswith("--format messages"):
            fix += " For another trainer than SFT, give --kind."
        raise ValueError(f"Unknown setting {name} in {where}. {fix}")


def _device_defaults() -> dict[str, bool]:
    """TRL's default, bf16 on an accelerator, is an error where there is none."""
    import torch

    if torch.accelerator.is_available():
        return {}
    return {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False}


def train_and_save(trainer: Any, dataset_name: str | None, *, evaluate: bool) -> None:
    """`evaluate` asks for an evaluation at the end, if there is a set for it."""
    args = trainer.args
    # A flag's value is always a string.
    resume = {"true": True, "false": None}.get(str(args.resume_from_checkpoint).lower(), args.resume_from_checkpoint)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    if evaluate and trainer.eval_dataset is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics, combined=False)
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=dataset_name)
    trainer.accelerator.print(f"Saved to {printable(args.output_dir)}")
