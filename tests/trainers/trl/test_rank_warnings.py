"""Two real ranks show each warning once between them, whether both find its cause or only the second does."""

import json

import pytest

from tests.support import run_ranks

FILES = {
    "repeated.csv": "prompt,completion\na,b\nprompt,completion\nc,d\n",
    "titled.csv": "A title\nprompt,completion\na,b\nc,d\ne,f\n",
    "lines0.jsonl": '{"text": "a"}\n',
    "lines1.jsonl": '{"text": "a"}\n{"text": \n{"text": "b"}\n',
}


@pytest.fixture(scope="module")
def shown(tmp_path_factory, model_folder):
    """For each case, the warnings of each rank."""
    folder = tmp_path_factory.mktemp("warnings")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    env = {"ARROWFEED_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    run_ranks(2, "-m", "tests.trainers.trl.warnings_script", folder, model_folder, env=env)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: [rank[case] for rank in ranks] for case in ranks[0]}


def counts(ranks, text):
    return [sum(text in message for message in messages) for messages in ranks]


@pytest.mark.parametrize(("case", "text"), [("quick_start", "max_length"), ("settings", "'executer'")])
def test_the_first_rank_shows_what_all_ranks_find(shown, case, text):
    assert counts(shown[case], text) == [1, 0]


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("file_that_both_read", "repeats the header"),
        ("stream_that_both_read", "max_length"),
        ("forked_worker", "From a worker"),
    ],
)
def test_one_rank_shows_what_either_might_have_found_alone(shown, case, text):
    assert sum(counts(shown[case], text)) == 1


@pytest.mark.parametrize(
    ("case", "text"),
    [("own_stream", "max_length"), ("own_file_of_a_stream", "Unreadable lines"), ("own_csv_file", "as a title")],
)
def test_what_only_the_second_rank_finds_is_not_lost(shown, case, text):
    assert counts(shown[case], text) == [0, 1]


def test_no_warning_is_shown_twice(shown):
    for first, second in shown.values():
        assert len({*first, *second}) == len(first) + len(second)
