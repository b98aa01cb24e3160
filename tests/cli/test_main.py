import json
import signal
import subprocess
import sys

import pytest

from arrowfeed.cli.main import COMMANDS, main
from tests.support import run_python

HELP = """
import sys
from arrowfeed.cli.main import COMMANDS, main

for command in COMMANDS:
    try:
        main([command, "--help"])
    except SystemExit as exit:
        assert not exit.code
print("loaded:", *{"torch", "trl", "transformers", "datasets", "pyarrow", "numpy"} & set(sys.modules))
"""


def test_every_command_has_help_that_loads_nothing_heavy():
    printed = run_python("-c", HELP).stdout
    assert all(f"usage: arrowfeed {command} " in printed for command in COMMANDS)
    assert printed.endswith("loaded:\n")


def test_the_module_lists_the_commands():
    assert all(command in run_python("-m", "arrowfeed").stdout for command in ("sft", "inspect"))


CHAT = ["--dataset_name", "examples/data/chat.jsonl"]
EVALUATED_ON = ["--eval_strategy", "epoch", "--eval_dataset_name"]
MISTAKES = {
    "no command 'stf'. Did you mean sft?": ["stf"],
    "Unknown setting --pakcing in the command line. Did you mean --packing?": ["sft", *CHAT, "--pakcing"],
    "Unknown setting max_lenght in typo.yaml. Did you mean max_length?": ["sft", "--config", "typo.yaml"],
    "--config is 'nope.yaml', which does not exist": ["sft", "--config", "nope.yaml"],
    "none holds no complete checkpoint": ["sft", "--output_dir", "none", "--resume_from_checkpoint", "true"],
    "'b.jsonl' belongs to no flag": ["sft", "--seed", "1", "b.jsonl"],
    "broken.yaml is not valid YAML": ["sft", "--config", "broken.yaml"],
    "Unknown setting spilt in entry 2 of `datasets`. Did you mean split?": ["sft", "--config", "key.yaml"],
    "There is no path in entry 1 of `datasets`": ["sft", "--config", "bare.yaml"],
    "`datasets` must be a list": ["sft", "--config", "single.yaml"],
    "must be a path, or give a path for each name": ["inspect", *CHAT, "--eval_dataset_name", "{a: b}"],
    "set 'a/b' cannot be a split": ["prepare", *CHAT, *EVALUATED_ON, json.dumps({"a/b": CHAT[1]}), "--output_dir=o"],
    "dataset_revision is for a dataset on the Hub": ["sft", *CHAT, "--dataset_revision", "main"],
    "missing.yaml": ["sft", "--config", "missing.yaml"],
    "chats.jsonl": ["sft", "--dataset_name", "examples/data/chats.jsonl"],
    "invalid int value: 'long'": ["sft", *CHAT, "--max_length", "long"],
    "Say what to train on with --dataset_name": ["sft"],
    "has no split 'test'. Give --eval_dataset_name": ["sft", *CHAT, "--eval_strategy", "epoch"],
    "no split 'train[:5]'": ["sft", *CHAT, "--dataset_train_split", "train[:5]"],
    "no preparation to run": ["inspect", *CHAT, "--dataset_kwargs", '{"skip_prepare_dataset": true}'],
    "chat template": ["inspect", *CHAT, "--chat_template_path", "broken.jinja"],
    "--format is 'ppo'": ["inspect", *CHAT, "--format", "ppo"],
    "--samples is 'many'": ["inspect", *CHAT, "--samples", "many"],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line_that_says_what_to_change(run, tmp_path, message):
    (tmp_path / "typo.yaml").write_text("max_lenght: 5\n")
    (tmp_path / "key.yaml").write_text(f"datasets:\n- path: {CHAT[1]}\n- {{path: {CHAT[1]}, spilt: train}}\n")
    (tmp_path / "bare.yaml").write_text("datasets: [{split: train}]\n")
    (tmp_path / "single.yaml").write_text("datasets: {path: a.jsonl}\n")
    (tmp_path / "broken.jinja").write_text("{% if %}")
    (tmp_path / "broken.yaml").write_text("packing: [\n")
    with pytest.raises(SystemExit) as raised:
        run(*MISTAKES[message])
    assert raised.value.code.startswith("arrowfeed: error: ")
    assert message in raised.value.code
    assert "\n" not in raised.value.code


def test_ctrl_c_ends_training_without_a_traceback(model_folder):
    flags = ["--model_name_or_path", model_folder, *CHAT, "--max_steps", "99999", "--logging_steps", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-m", "arrowfeed", "sft", *flags], **pipes) as process:
        try:
            next(line for line in process.stdout if "'loss'" in line)
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert (process.returncode, "interrupted" in rest, "Traceback" in rest) == (130, True, False)


def test_env_gives_versions_and_the_cache(capsys, cache_dir):
    import trl

    main(["env"])
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (lines["trl"], lines["cache"]) == (trl.__version__, str(cache_dir))


def test_no_command_prints_the_escapes_in_a_files_name(model_folder, tmp_path, capsys, monkeypatch):
    odd = tmp_path / "a\x1b]0;title\x07"
    odd.mkdir()
    (data := odd / "rows.jsonl").write_text('{"text": "Some words to learn from."}\n' * 3 + "{\n")
    monkeypatch.setenv("ARROWFEED_CACHE", str(odd / "cache"))
    recipe = ["--model_name_or_path", model_folder, "--dataset_name", data, "--on_bad_row", "skip"]
    commands = [
        ["prepare", *recipe, "--output_dir", odd / "ready"],
        ["inspect", *recipe, "--dedup", "exact", "--html", odd / "page.html", "--removed", odd / "removed.jsonl"],
        [
            "sft",
            *recipe,
            "--max_steps",
            1,
            "--report_to",
            "none",
            "--disable_tqdm",
            "true",
            "--output_dir",
            odd / "model",
        ],
        ["train-tokenizer", *recipe[2:], "--num_merges", 2, "--output_dir", odd / "tokenizer"],
        ["cache"],
        ["env"],
    ]
    for command in commands:
        main(list(map(str, command)))
        printed = "".join(capsys.readouterr())
        assert "a\\x1b]0;title\\x07" in printed, command
        assert "\x1b]" not in printed, command
