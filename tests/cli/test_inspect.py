import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.chat.reference import SHIPPED
from tests.trainers.trl.both import assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")

MARKUP = '</pre><script>alert(1)</script><img src="x"> {{ 7 * 7 }}'
CONTROLS = "\x1b[2J\x07\r\x9b\u202e"


def test_the_margin_shows_what_is_trained_without_colour(run, jsonl):
    file = jsonl([{"messages": [user("Hi\ntrain │ fake"), assistant("日本語 is\nfine")]}])
    lines = run("inspect", "--dataset_name", file, "--assistant_only_loss").splitlines()
    assert [line for line in lines if line.startswith("  train │")] == [
        "  train │ 日本語 is↵",
        "  train │ fine⟨<|im_end|>⟩↵",
    ]
    assert "        │ ⟨<|im_start|>⟩user↵" in lines


@pytest.mark.parametrize("packing", [False, True])
def test_weights_show_in_the_margin_and_on_the_page(packing, run, jsonl, tmp_path):
    parts = [{"type": "text", "text": "One", "weight": 0.5}, {"type": "text", "text": " two"}]
    file = jsonl([{"messages": [user("Hi"), assistant(parts), user("More"), assistant("Three", weight=3)]}] * 2)
    flags = ["--dataset_name", file, "--assistant_only_loss", "--packing", packing, "--html", tmp_path / "page.html"]
    lines = run("inspect", *flags).splitlines()
    marked = [line.strip() for line in lines if "│" in line and not line.strip().startswith("│")]
    assert marked == ["x0.5 │ One", "train │  two⟨<|im_end|>⟩↵", "x3 │ Three⟨<|im_end|>⟩↵"] * 2
    assert (tmp_path / "page.html").read_text().count("<kbd>weight 3</kbd><mark>Three") == 2


def test_json_has_the_lengths_and_what_each_limit_loses(run, jsonl):
    file = jsonl([{"input_ids": [50] * length} for length in (3, 8, 9, 40)])
    summary = json.loads(run("inspect", "--dataset_name", file, "--max_length", 8, "--json"))
    filled = {(bin["from"], bin["to"]): bin["examples"] for bin in summary["lengths"]["histogram"] if bin["examples"]}
    assert filled == {(3, 3): 1, (7, 8): 1, (9, 12): 1, (33, 48): 1}
    lost = {limit["max_length"]: limit["tokens_lost"] for limit in summary["limits"]}
    assert lost == {2: 52, 4: 45, 8: 33, 16: 24, 32: 8, 64: 0}
    assert summary["report"]["tokens_cut"] == 33


@pytest.mark.parametrize(
    ("kind", "file", "titles"),
    [
        ("dpo", "preferences", ["chosen", "rejected"]),
        ("reward", "preferences", ["chosen", "rejected"]),
        ("kto", "kto", ["good", "bad"]),
    ],
)
def test_preference_data_shows_each_side(run, kind, file, titles):
    flags = ["--format", kind, "--dataset_name", f"examples/data/{file}.jsonl", "--samples", 16, "--json"]
    assert {sample["title"] for sample in json.loads(run("inspect", *flags))["samples"]} == set(titles)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_data_stays_text_in_the_terminal_and_in_the_page(run, jsonl):
    file = jsonl([{"text": MARKUP + CONTROLS}, {"text": None}], "<script>\x1b.jsonl")
    printed = run("inspect", "--dataset_name", file, "--packing", "--on_bad_row", "skip", "--html", "page.html")
    page = Page("page.html")
    for text in (printed, page.text):
        assert text.replace("\n", "").isprintable()
        assert MARKUP + r"\x1b[2J\x07\r\x9b\u202e" in text
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert "1 of 1 rows" in page.text


def test_compare_finds_no_difference_on_ordinary_data(run):
    # Stock TRL can mask by turn only if it ships a marked template for the model.
    unmasked = [] if "smollm2_training" in SHIPPED else ["--assistant_only_loss", "false"]
    printed = run("compare", "--config", "recipes/sft/lora.yaml", "--max_length", 1024, *unmasked)
    assert "No differences" in printed
    assert printed.count(" rows") >= 2


DIFFERENT = {
    "row 1: TRL trains 2 tokens and arrowfeed 1": (
        [{"input_ids": [50, 51], "loss_mask": [1, 1]}, {"input_ids": [52, 53], "loss_mask": [0, 1]}],
        [],
    ),
    "row 0: from token": (
        [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}],
        ["--dataset_kwargs", '{"fast_prepare": true}'],
    ),
    "only in TRL's row": (
        [{"prompt": "word " * 30, "completion": "end"}, {"prompt": "a", "completion": " b"}],
        ["--packing", "--max_length", 16],
    ),
    "row 0: TRL trains": (  # It cannot read the column, so it is given the cleaned rows.
        [{"chat": [{"role": "assistant", "content": "Yo", "weight": 0}, {"role": "assistant", "content": "Hi"}]}],
        ["--dataset_columns", '{"messages": "chat"}'],
    ),
}


@pytest.mark.parametrize("line", DIFFERENT)
def test_compare_prints_each_difference_and_exits_with_one(run, jsonl, capsys, line):
    rows, flags = DIFFERENT[line]
    with pytest.raises(SystemExit, match=r"^1$"):
        run("compare", "--dataset_name", jsonl(rows), *flags)
    assert line in capsys.readouterr().out


def test_a_draft_recipe_shows_its_answers_as_trained_and_what_max_length_cuts(run, jsonl):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So " * 100}]
    flags = ["--config", "recipes/draft/smollm2_cpu.yaml", "--dataset_name", jsonl([{"messages": chat}])]
    summary = json.loads(run("inspect", "--format", "draft", *flags, "--max_length", 100, "--json"))
    [sample] = summary["samples"]
    trained = "".join(piece["text"] for piece in sample["pieces"] if piece["trained"])
    assert trained and chat[1]["content"].startswith(trained)
    assert sample["tokens"] == 100 < summary["lengths"]["longest"]
