"""`arrowfeed inspect --run` finds what went wrong in a record whose faults are known."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from arrowfeed import load_data
from arrowfeed.cli.main import main
from arrowfeed.inspection.run_files import EXAMPLE, ExampleWriter
from arrowfeed.io.provenance import Origin, origins_of_rows
from tests.support import ROOT, run_python

ORIGINS = {1: Origin("math", "math.jsonl", "line"), 2: Origin("chat", "chat.jsonl", "line")}


@pytest.fixture
def inspect(capsys):
    def inspect(*flags):
        capsys.readouterr()
        main(["inspect", "--run", "run", *map(str, flags)])
        printed = capsys.readouterr().out
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in flags else printed

    return inspect


def usual_run(seed=0, count=5000, batch=8):
    """The loss falls, one source's is far above the other's, and a third of the examples are a few noisy tokens."""
    rng, examples = np.random.default_rng(seed), np.zeros(count, EXAMPLE)
    examples["step"], examples["line"] = np.arange(count) // batch + 1, rng.permutation(count) + 1
    examples["origin"], examples["has_loss"] = rng.integers(1, 3, count), True
    examples["weight"] = 1
    tokens = np.where(rng.random(count) < 0.3, rng.integers(1, 6, count), rng.integers(30, 300, count))
    level = np.where(examples["origin"] == 1, 0.7, 3.0) + 3 * np.exp(-np.arange(count) / 300)
    examples["trained_tokens"], examples["loss"] = tokens, np.abs(level + rng.normal(0, np.sqrt(0.04 + 9 / tokens)))
    return examples


def store(examples, origins=ORIGINS, kind="sft"):
    writer = ExampleWriter(Path("run/examples"), "0a", kind, {})
    writer.add(examples)
    writer.write(origins)


@pytest.mark.parametrize("seed", range(5))
def test_a_garbled_row_comes_first_though_many_have_a_higher_loss(seed, inspect):
    examples = usual_run(seed)
    at = 3000 + 400 * seed
    examples[at] = (examples["step"][at], 1, 9999, 60, 4.5, True, 1)
    assert np.count_nonzero(examples["loss"] > 4.5) > 200
    store(examples)
    first = inspect("--json")["highest"][0]
    assert (first["file"], first["line"], first["step"]) == ("math.jsonl", 9999, at // 8 + 1)
    assert "math.jsonl, line 9999" in inspect().split("Examples with")[1].splitlines()[2]


def test_a_spike_and_the_start_of_a_lasting_jump_stand_out(inspect):
    examples = usual_run()
    examples["loss"][examples["step"] == 200] += 2
    examples["loss"][examples["step"] >= 400] += 1
    store(examples)
    steps = [step["step"] for step in inspect("--json")["steps"]]
    assert steps[0] == 200 and 400 in steps and all(400 <= step < 420 for step in steps[1:])


def test_the_usual_loss_soon_leaves_the_first_steps_behind(inspect):
    examples = usual_run(count=60, batch=2)
    examples["origin"], examples["trained_tokens"] = 1, 80
    examples["loss"] = np.where(examples["step"] <= 8, 4, 3) + np.random.default_rng(0).normal(0, 0.1, 60)
    examples["loss"][41] = 6
    store(examples)
    found = inspect("--json")
    assert found["highest"][0]["usual_loss"] == pytest.approx(3, abs=0.2)
    assert [step["step"] for step in found["steps"]] == [21]


def test_a_step_shows_the_weights_that_its_logged_loss_has(inspect):
    examples = usual_run(count=16)
    examples["weight"][9] = 50
    store(examples)
    assert "and an unweighted loss of" in (shown := inspect("--step", 2))
    assert shown.count(" of weight ") == shown.count("trained tokens of weight 50") == 1
    assert "weight" not in inspect("--step", 1)


def test_no_step_of_a_calm_run_stands_out(inspect):
    store(usual_run())
    assert "No step stands out." in inspect()


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_sources_loss_is_a_mean_over_tokens_only_in_sft(kind, inspect):
    store(examples := usual_run(count=480), kind=kind)
    summary = inspect("--json")
    assert [source["source"] for source in summary["sources"]] == ["chat", "math"]
    for period in summary["periods"]:
        own = examples[(examples["step"] >= period["first_step"]) & (examples["step"] <= period["last_step"])]
        own = own[own["origin"] == 1]
        expected = np.average(own["loss"], weights=own["trained_tokens"] if kind == "sft" else None)
        assert period["losses"][1] == pytest.approx(expected, rel=1e-5)


def test_the_example_that_broke_the_model_comes_first_and_not_those_after_it(inspect):
    examples = usual_run(count=800)
    examples["loss"][403] = np.inf
    examples["loss"][408:] = np.nan
    store(examples)
    summary = inspect("--json", "--html", "run.html")
    assert [example["loss"] for example in summary["highest"] if isinstance(example["loss"], str)] == ["inf"]
    assert summary["highest"][0]["line"] == examples["line"][403] and summary["losses_not_finite"] == 393
    assert [step["step"] for step in summary["steps"] if step["loss"] == "nan"] == [summary["steps"][0]["step"]] == [51]
    assert inspect("--step", 51, "--json")["highest"][0]["loss"] == "inf"


def test_a_row_of_several_epochs_is_listed_once(inspect):
    examples = usual_run(count=800)
    for at in (300, 700):
        examples[at] = (examples["step"][at], 1, 9999, 60, 20, True, 1)
    store(examples)
    assert [example["line"] for example in inspect("--json")["highest"]].count(9999) == 1


@pytest.mark.parametrize("has_loss", [False, True])
def test_one_example_of_an_unknown_place_is_shown(has_loss, inspect):
    store(np.array([(7, 99, 5, 3, 0.0, has_loss, 1)], EXAMPLE))
    assert pq.read_table("run/examples").to_pylist() == [
        {"step": 7, "source": None, "file": None, "line": None, "trained_tokens": 3, "loss": 0.0 if has_loss else None}
    ]
    assert "6 earlier steps are not recorded" in inspect("--html", "run.html")
    assert "an unknown place" in inspect("--step", 7, "--html", "step.html")


HOSTILE = "<script>alert(1)</script>\x1b[2J\u202e"


@pytest.fixture
def data(jsonl):
    """A step of three rows of a real file."""
    answers = ["fine", HOSTILE, "long " * 1000]
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": a}]} for a in answers]
    file = jsonl(rows, "<b>\x1b.jsonl")
    (origin,), rows = origins_of_rows(load_data(file), "chat")
    examples, places = np.zeros(3, EXAMPLE), rows.take(np.arange(3))
    examples["origin"], examples["line"], examples["loss"] = places.numbers, places.lines, [1, 3, 2]
    examples["step"], examples["trained_tokens"], examples["has_loss"] = 1, 10, True
    store(examples, {origin.number: origin})
    return file


def test_a_step_lists_its_examples_by_loss_with_their_text(data, inspect):
    listed = inspect("--step", 1, "--json")["highest"]
    assert [(each["file"], each["line"], each["note"]) for each in listed] == [(str(data), n, None) for n in (2, 3, 1)]
    assert listed[0]["text"] == [{"name": "user", "text": "Hi"}, {"name": "assistant", "text": HOSTILE}]
    assert "more characters" in inspect("--step", 1) and "more characters" not in inspect("--step", 1, "--full")
    assert "assistant: fine" not in inspect("--step", 1, "--samples", 2)


def test_a_file_that_has_changed_or_gone_is_named(data, inspect):
    data.write_text(data.read_text().replace("fine", "good"))
    assert inspect("--step", 1).count("The file has changed") == 3
    assert ".jsonl has changed since the run" in inspect()
    data.write_text(data.read_text().splitlines()[0] + "\n")
    assert "The file has changed" in inspect("--step", 1)
    data.unlink()
    assert inspect("--step", 1).count("The file is gone") == 3


@pytest.mark.parametrize("flags", [(), ("--step", 1)])
def test_text_stays_text(flags, data, inspect):
    printed, page, tags = inspect(*flags, "--html", "page.html"), Path("page.html").read_text(), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert not {"script", "b"} & tags and ("polyline" in tags) == (not flags)
    assert "<b>\\x1b.jsonl" in printed and not {"\x1b", "\u202e"} & set(printed + page)


def test_it_imports_no_torch(data):
    result = run_python("-X", "importtime", "-m", "arrowfeed", "inspect", "--run", "run", "--step", 1, cwd=Path.cwd())
    assert "assistant: fine" in result.stdout and " torch\n" not in result.stderr


def test_mistakes_are_named(inspect):
    with pytest.raises(SystemExit, match="has no record"):
        inspect()
    with pytest.raises(SystemExit, match="--step needs --run"):
        main(["inspect", "--step", "3"])
    store(usual_run(count=80))
    for flags, message in {
        ("--step", 11): "from 1 to 10",
        ("--step", "x"): "whole",
        ("--format", "dpo"): "only",
    }.items():
        with pytest.raises(SystemExit, match=message):
            inspect(*flags)
    (file,) = Path("run/examples").iterdir()
    pq.write_table(pq.read_table(file).replace_schema_metadata({"arrowfeed": '{"version": 2}'}), file)
    with pytest.raises(SystemExit, match="has format 2"):
        inspect()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SystemExit, match=f"{file.name} is damaged"):
        inspect()


def test_a_record_of_the_first_format_opens(inspect):
    Path("run").symlink_to(ROOT / "tests" / "released" / "run_records" / "1")
    summary = inspect("--json")
    assert (summary["kind"], summary["last_step"], summary["examples"]) == ("sft", 10, 80)
    assert [summary["highest"][0][key] for key in ("step", "file", "line", "loss")] == [6, "math.jsonl", 9999, 20]
