"""`inspect`, `compare` and the agent recipe, on conversations that are split and trained as trees."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from transformers import BloomConfig

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.inspection.drawing import drawn_runs
from arrowfeed.inspection.tree_runs import described_tree, run_edges
from arrowfeed.rows.forest import Forest
from tests.chat.reference import SHIPPED
from tests.cli.test_inspect import CONTROLS, MARKUP, Page
from tests.trainers.trl.both import assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:.*rows of the train dataset")

RECIPE = ["--config", "recipes/sft/agent.yaml"]
QWEN3 = ["--chat_template_path", "trl:qwen3", "--assistant_only_loss", "--max_length", 8192]


def chat(turns, thought="I think about", question="What is"):
    messages = []
    for turn in range(turns):
        answer = assistant(f"It is {turn}.") | {"reasoning_content": f"{thought} {turn}."}
        messages += [user(f"{question} {turn}?"), answer]
    return {"messages": messages}


def summary_of(run, *flags):
    return json.loads(run("inspect", *flags, "--json"))


def branch_texts(sample):
    """Put each branch together from the JSON alone, as a user's script would."""
    runs, texts = sample["tree"]["runs"], []
    for own in runs:
        text = "".join(piece["text"] for piece in sample["pieces"][slice(*own["pieces"])])
        texts.append(text if own["parent"] is None else texts[own["parent"]] + text)
    return [text for text, own in zip(texts, runs, strict=True) if own["ends_branch"] is not None]


def test_the_runs_of_a_tree_spell_each_turn_as_the_template_writes_it(run, jsonl, small):
    messages = chat(4)["messages"]
    [sample] = summary_of(run, "--dataset_name", jsonl([{"messages": messages}]), *QWEN3)["samples"]
    written = [
        small.apply_chat_template(messages[:end], chat_template=SHIPPED["qwen3"], tokenize=False)
        for end in (2, 4, 6, 8)
    ]
    assert branch_texts(sample) == written
    assert sample["tree"]["tokens_as_plain_rows"] == sum(len(small(text)["input_ids"]) for text in written)
    assert sum(own["tokens"] for own in sample["tree"]["runs"]) == sample["tokens"]


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_is_drawn_with_each_run_once_and_a_narrow_margin(seed):
    rng, starts, lengths = np.random.default_rng(seed), [0], [5]
    for _ in range(63):
        starts.append(rng.integers(max(1, starts[-1] - 3), starts[-1] + lengths[-1] + 1))
        lengths.append(rng.integers(1, 6))
    tree = Forest(np.array(starts), np.array(lengths))
    edges = run_edges(tree).tolist()
    described = described_tree(tree, np.arange(tree.size), edges)
    paths = []
    for own in described["runs"]:
        before = [] if own["parent"] is None else paths[own["parent"]]
        assert own["position"] == len(before)
        paths.append([*before, *range(edges[own["pieces"][0]], edges[own["pieces"][1]])])
    ended = [path for path, own in zip(paths, described["runs"], strict=True) if own["ends_branch"] is not None]
    assert ended == [path.tolist() for path in tree.paths()]
    drawn = drawn_runs({"tree": described, "pieces": edges[:-1]})
    assert sorted(piece for each in drawn for piece in each.pieces) == edges[:-1]
    assert max(len(each.lines) for each in drawn) <= 2 * 7 + 1


def test_a_long_conversation_is_short_in_the_terminal_and_whole_on_the_page(run, jsonl):
    flags = ["--dataset_name", jsonl([chat(60)]), *QWEN3]
    printed = run("inspect", *flags, "--html", "page.html")
    outline = re.findall(r"^ +([\d,]+) +([\d,]+)  [●├└┆]", printed, re.MULTILINE)
    [sample] = summary_of(run, *flags)["samples"]
    totals = np.array([[int(cell.replace(",", "")) for cell in line] for line in outline]).sum(axis=0)
    assert totals.tolist() == [sample["tokens"], sample["tree"]["trained"]]
    assert len(printed.partition("A tree of 60 branches")[2].splitlines()) in range(20, 60)
    for text in (run("inspect", *flags, "--full"), Page("page.html").text):
        assert all(f"branch {turn + 1}" in text and f"I think about {turn}." in text for turn in range(60))


def test_the_text_of_a_tree_stays_text(run, jsonl):
    file = jsonl([chat(2, thought=CONTROLS + MARKUP, question=CONTROLS + MARKUP)])
    printed = run("inspect", "--dataset_name", file, *QWEN3, "--html", "page.html")
    page = Page("page.html")
    for text in (printed, page.text):
        assert "A tree of 2 branches" in text and MARKUP in text
        assert text.replace("\n", "").isprintable()
    assert not page.tags & {"script", "img", "link"}


@pytest.mark.parametrize("settings", [[], ["--packing"], ["--on_too_long", "drop"], ["--truncation_mode", "keep_end"]])
def test_each_line_of_the_limits_is_what_that_max_length_gives(run, jsonl, settings):
    flags = ["--dataset_name", jsonl([chat(9), chat(1), chat(5)]), *QWEN3, *settings, "--samples", 0]
    summary = summary_of(run, *flags, "--max_length", 200)
    assert summary["trees"]["branches"] == 15 and summary["folding"] is None
    plain = summary_of(run, *flags, "--max_length", 200, "--tree_rows", "false")
    assert plain["lengths"] == summary["lengths"] and plain["trees"] is None
    assert len(summary["limits"]) > 3
    for line in summary["limits"]:
        other = summary_of(run, *flags, "--max_length", line["max_length"])
        assert line in other["limits"]
        assert line.get("tree_tokens") == (None if "keep_end" in settings else other["report"]["tree_tokens"])


def test_packed_trees_are_drawn_from_a_prepared_folder_as_from_the_recipe(run):
    packed = [*RECIPE, "--packing", "--tree_rows", "true", "--max_length", 4096]
    run("prepare", *packed, "--output_dir", "ready")
    direct, stored = summary_of(run, *packed), summary_of(run, *RECIPE[:2], *packed[2:], "--dataset_name", "ready")
    assert stored["samples"] == direct["samples"] and stored["lengths"] == direct["lengths"]
    assert max(sample["tree"]["branches"] for sample in stored["samples"]) > 4  # No conversation has so many alone.
    assert all(sum(own["tokens"] for tree in row for own in tree) <= 4096 for row in stored["packed_rows"])


def test_a_model_that_cannot_run_trees_is_shown_its_plain_rows(jsonl, small, capsys):
    small.save_pretrained("bloom")
    BloomConfig(vocab_size=len(small), n_layer=1).save_pretrained("bloom")
    flags = ["inspect", "--model_name_or_path", "bloom", "--dataset_name", jsonl([chat(3)]), *QWEN3, "--json"]
    main(list(map(str, flags)))
    summary = json.loads(capsys.readouterr().out)
    assert summary["report"]["rows_out"] == 3 and summary["report"]["tree_obstacle"]
    assert summary["folding"]["computed_token_share"] < 1
    main([*map(str, flags), "--tree_rows", "true"])
    assert "warning: The trainer would refuse these trees" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [[], ["--tree_rows", "false"], ["--packing", "--tree_rows", "true"]])
def test_compare_gives_one_line_for_each_split_conversation(run, jsonl, capsys, settings):
    with pytest.raises(SystemExit, match=r"^1$"):
        run("compare", "--dataset_name", jsonl([chat(1), chat(7), chat(1, "Hm"), chat(3)]), *QWEN3, *settings)
    printed = capsys.readouterr().out
    places = re.findall(r"^(.*): changed by split_turns", printed, re.MULTILINE)
    assert places == ["row 1", "row 3"] or ("--packing" in settings and len(places) == 2)
    assert "only with split_turns: 10 branches" in printed and "Differences: 3\n" in printed


@pytest.mark.parametrize("loss", ["true", "false"])
def test_compare_finds_no_difference_in_trees_of_whole_conversations(run, loss):
    trees = ["--packing", "--tree_rows", "true", "--split_turns", "false", "--max_length", 4096]
    assert "No differences" in run("compare", *RECIPE, *trees, "--assistant_only_loss", loss)


def test_each_source_of_a_mixture_is_shown_and_compared_with_the_loss_that_it_has_there(run, jsonl, capsys):
    sources = [{"path": str(jsonl([chat(3)], "chats.jsonl"))}, {"path": str(jsonl([{"text": "Salt."}], "notes.jsonl"))}]
    flags = ["--datasets", json.dumps(sources), *QWEN3]
    chats, notes = summary_of(run, *flags)["samples"]
    assert chats["tree"]["branches"] == 3 and "tree" not in notes
    assert "Salt." in "".join(piece["text"] for piece in notes["pieces"])
    with pytest.raises(SystemExit, match=r"^1$"):
        run("compare", *flags)
    of_chats, _, of_notes = capsys.readouterr().out.partition("The source notes")
    assert "row 0: changed by split_turns" in of_chats and "No differences" in of_notes


def test_the_agent_recipe_trains_trees_that_are_cut_nowhere(run, capsys):
    main(["sft", *RECIPE, "--max_steps", "1", "--output_dir", "out"])
    printed = "".join(capsys.readouterr())
    report = summary_of(run, *RECIPE)["report"]
    assert report["tree_rows"] and report["rows_out"] == report["rows_in"]
    assert not (report["tokens_cut"] or report["dropped"] or report["noticed"] or report["unused"])
    assert f"{report['tree_tokens']:,} as trees" in printed and "the rows are plain" not in printed
    assert "not the model's own" not in printed
    assert Path("out/chat_template.jinja").read_text(encoding="utf-8") == SHIPPED["qwen3"]


def test_a_shipped_template_is_found_by_its_name_or_refused(model_folder):
    prepared = arrowfeed.prepare_dataset("examples/data/chat.jsonl", model_folder, chat_template_path="trl:qwen3")
    assert prepared.processing_class.chat_template == SHIPPED["qwen3"]
    with pytest.raises(ValueError, match="Did you mean trl:qwen3"):
        arrowfeed.SFTConfig(chat_template_path="trl:qwen_3", use_cpu=True)
