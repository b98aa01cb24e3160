import json

import datasets
import pytest
from tokenizers import Tokenizer

from arrowfeed import train_tokenizer
from arrowfeed.cli.main import main
from arrowfeed.vocab.tokenizer import TrainedTokenizer
from tests.support import run_python
from tests.vocab.corpora import PROSE


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command beside train.jsonl, and gives its lines by name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in PROSE))

    def run(flags):
        main(["train-tokenizer", "--dataset_name", "train.jsonl", "--output_dir", "out", *flags.split()])
        return {line[:16].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}

    return run


def test_the_command_measures_on_rows_that_it_did_not_train_on(run):
    printed = run("--algorithm superbpe --vocab_size 330 --hold_out_every 5")
    held_out = PROSE[4::5]
    expected = train_tokenizer([text for text in PROSE if text not in held_out], "superbpe", vocab_size=330)
    assert printed["digest"] == TrainedTokenizer.from_pretrained("out").digest == expected.digest
    size = len("".join(held_out).encode())
    exact = size / sum(len(expected.encode(text)) for text in held_out)
    exported = size / sum(map(len, Tokenizer.from_file("out/tokenizer.json").encode_batch(held_out)))
    assert printed["held out"] == f"3 rows, {size} bytes"
    assert printed["bytes per token"] == f"{exact:.3f} by the merges, {exported:.3f} by tokenizer.json"


def test_flags_reach_training(run, tmp_path):
    (tmp_path / "test.txt").write_text("the cat\n")
    printed = run(
        r"--algorithm bne --n 3 --num_merges 20 --unit bytes --pre_tokenizer \S+ --max_rows 4 --hold_out_every 2 "
        "--eval_dataset_name test.txt --mask_token [MASK] --special_tokens <a> <b>"
    )
    expected = train_tokenizer(PROSE[:4], "bne", n=3, num_merges=20, unit="bytes", pre_tokenizer=r"\S+")
    assert (printed["digest"], printed["held out"]) == (expected.digest, "1 rows, 7 bytes")
    assert TrainedTokenizer.from_pretrained("out").encode("[MASK]<a><b>") == [0, 1, 2]


def test_the_command_continues_from_a_folder(run):
    run("--num_merges 10 --unit bytes")
    printed = run("--num_merges 30 --start_from out")
    assert printed["digest"] == train_tokenizer(PROSE, num_merges=30, unit="bytes").digest
    assert printed["held out"].startswith("no text")


def test_a_hub_dataset_is_streamed(run, monkeypatch):
    def load_dataset(name, config, *, split, streaming):
        assert (name, config, split, streaming) == ("someone/corpus", "en", "extra", True)
        return datasets.Dataset.from_dict({"text": PROSE[:3]}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    printed = run("--dataset_name someone/corpus --dataset_config en --dataset_train_split extra --num_merges 9")
    assert printed["digest"] == train_tokenizer(PROSE[:3], num_merges=9).digest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name missing.jsonl", "missing.jsonl"),
        ("--eval_dataset_name missing.jsonl", "missing.jsonl"),
        ("--dataset_text_field body", "train.jsonl line 1: there is no column 'body'"),
        ("--output_dir train.jsonl/out", "is not a folder"),
        ("--vocab_size 10", "vocab_size is 10"),
        ("--start_from nowhere", "nowhere has no arrowfeed_merges.json"),
    ],
)
def test_a_mistake_is_one_line_and_nothing_is_saved(flags, message, run, tmp_path):
    with pytest.raises(SystemExit, match=f"^arrowfeed: error: .*{message}.*$"):
        run(flags)
    assert not (tmp_path / "out").exists()


def test_help_imports_nothing_slow():
    result = run_python("-X", "importtime", "-m", "arrowfeed", "train-tokenizer", "--help")
    assert "--algorithm" in result.stdout
    assert not {"numba", "numpy", "pyarrow"} & set(result.stderr.split())
