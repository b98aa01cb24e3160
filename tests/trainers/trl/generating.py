"""What the tests of RLOO and distillation share: each compares a run of ours with stock TRL's on the same batches."""

import json

import pytest
import torch
import trl
from safetensors.torch import load_file

import arrowfeed
from arrowfeed.cli.main import main
from tests.schema.forms import write_jsonl
from tests.support import is_at_least, run_ranks
from tests.trainers.trl.both import QUIET, assistant
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import assert_same_outcome, outcome, rows_for, trainer_of

STEPS = {"max_steps": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
# RLOO's loss is 0 on the first pass over a batch, whatever the model computes, so it makes two.
SETTINGS = {"RLOO": STEPS | {"num_iterations": 2}, "Distillation": STEPS}
_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


def build(package, kind, tokenizer, folder, **settings):
    return trainer_of(package, kind, tokenizer, folder, **SETTINGS[kind] | settings)


def saved(folder, tokenizer, seed=0):
    tiny(seed=seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rows_in_last_pass(model):
    """Return a list that always holds the number of rows that the model's decoder last computed."""

    def note(module, given):
        rows[:] = [len(given[0])]

    rows = []
    model.get_input_embeddings().register_forward_pre_hook(note)
    return rows


def assert_as_in_trl(kind, tokenizer, folder, *, data=None, folded=True, given=dict, **settings):
    """`data` takes the place of our trainer's rows. `given` makes further arguments, anew for each side."""
    own_data = {} if data is None else {"train_dataset": data}
    trainer = build(arrowfeed, kind, tokenizer, folder, given=given() | own_data, **settings)
    ours, stock = outcome(trainer), outcome(build(trl, kind, tokenizer, folder, given=given(), **settings))
    assert_same_outcome(ours, stock, folded=folded)
    assert max(abs(entry["loss"]) for entry in stock[0]) > 1e-3
    assert trainer.prepare_reports["train"].path == "fast"
    return trainer


def sharegpt_file(path, rows):
    """Write the prompts as whole ShareGPT conversations, which TRL cannot read."""
    chats = [[*row["prompt"], assistant("An answer.")] for row in rows]
    turns = [[{"from": _SPEAKERS[each["role"]], "value": each["content"]} for each in chat] for chat in chats]
    return str(write_jsonl(path, [{"conversations": own} for own in turns]))


def mixture(folder, kind):
    """Return two sources of different shapes that together hold the usual prompts, in their order."""
    rows = rows_for(kind)
    alpaca = [{"system": row["prompt"][0]["content"], "instruction": row["prompt"][1]["content"]} for row in rows[5:]]
    return [
        {"path": sharegpt_file(folder / "chats.jsonl", rows[:5])},
        {"path": str(write_jsonl(folder / "alpaca.jsonl", alpaca))},
    ]


def assert_the_command_trains_as_trl(command, kind, tokenizer, folder, flags, given):
    """`flags` give the command what `given` gives TRL's trainer."""
    model = saved(folder / "model", tokenizer)
    stock = build(trl, kind, tokenizer, folder / "stock", given={"model": model, **given})
    names = [*QUIET, *SETTINGS[kind], "per_device_train_batch_size", "max_completion_length", "max_grad_norm"]
    names += ["num_generations", "beta"] if kind == "RLOO" else []
    settings = {name: getattr(stock.args, name) for name in names}
    settings |= {"report_to": "none", "optim": "sgd", "logging_steps": 1, "save_strategy": "steps"}
    settings |= {"model_name_or_path": model, "output_dir": folder / "ours"}
    settings["dataset_name"] = sharegpt_file(folder / "chats.jsonl", rows_for(kind))
    their_logs, _ = outcome(stock)
    main([command, *flags, *(text for name, value in settings.items() for text in (f"--{name}", str(value)))])

    logs = json.loads((folder / "ours/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert [entry["loss"] for entry in logs] == pytest.approx([entry["loss"] for entry in their_logs], abs=1e-4)
    assert all(entry["computed_token_share"] < 0.9 for entry in logs)
    before, ours, theirs = tiny().state_dict(), load_file(folder / "ours/model.safetensors"), stock.model.state_dict()
    errors = torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs])
    changes = torch.cat([(before[name] - theirs[name]).flatten() for name in theirs])
    assert errors.norm() < 1e-3 * changes.norm()


def assert_a_resumed_run_goes_on_as_in_trl(kind, tokenizer, folder):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}

    def whole_and_resumed(package, **given):
        output = folder / package.__name__
        whole = outcome(build(package, kind, tokenizer, output, given=given, **settings))
        trainer = build(package, kind, tokenizer, output, given=given, **settings)
        return whole, outcome(trainer, str(output / "checkpoint-2"))

    (their_logs, their_gradients), their_resumed = whole_and_resumed(trl)
    _, resumed = whole_and_resumed(arrowfeed, train_dataset=mixture(folder, kind))
    assert_same_outcome(resumed, their_resumed)
    if is_at_least("transformers", 5, 27):  # In earlier releases, TRL's own resumed run can differ from its whole one.
        assert_same_outcome(resumed, (their_logs, their_gradients[2:]))


def assert_two_ranks_train_as_trl(kind, folder):
    script = "tests.trainers.trl.generating_script"
    run_ranks(2, "-m", script, kind, folder, env={"ARROWFEED_CACHE": str(folder / "cache")})
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    for case in ranks[0]:
        for rank in ranks:
            assert_same_outcome(*rank[case])
    return ranks
