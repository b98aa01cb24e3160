"""What GRPO's trainer makes of the user's own dataset objects."""

import pytest
from datasets import ClassLabel, Dataset

import arrowfeed
from arrowfeed.tasks import prompts
from tests.planning.test_training import trainer_of
from tests.trainers.trl.both import assistant, user

PLAIN = [{"prompt": f"Count to {at}.", "answer": str(at), "level": at % 2} for at in range(4)]
CHATS = [row | {"prompt": [user(row["prompt"])]} for row in PLAIN]
ANSWERED = [{"messages": [user(row["prompt"]), assistant("Done.")], "level": row["level"]} for row in PLAIN]
LEVELS = ClassLabel(names=["easy", "hard"])


def dataset(rows, is_stream):
    data = Dataset.from_list(rows).cast_column("level", LEVELS)
    return data.to_iterable_dataset() if is_stream else data


@pytest.fixture
def trainer(model_folder, tmp_path):
    def build(train, evaluation, **settings):
        return trainer_of("GRPO", model_folder, train, tmp_path, {"eval_dataset": evaluation}, max_steps=1, **settings)

    return build


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("rows", [PLAIN, CHATS], ids=["plain", "chats"])
def test_an_evaluation_set_that_needs_no_change_is_the_same_object_and_is_still_checked(trainer, rows, is_stream):
    data = dataset(rows, is_stream)
    built = trainer(dataset(rows, False), data)
    assert built.eval_dataset is data
    assert built.prepare_reports["eval"].rows_in == 4
    assert trainer(dataset(rows, False), {"own": data}).eval_dataset["own"] is data


@pytest.mark.parametrize("is_stream", [False, True])
def test_an_evaluation_set_is_replaced_if_any_row_changes(trainer, is_stream):
    last_is_empty = dataset([*PLAIN, PLAIN[0] | {"prompt": ""}], is_stream)
    built = trainer(dataset(PLAIN, False), last_is_empty, on_bad_row="skip")
    assert (list(built.eval_dataset), built.prepare_reports["eval"].rows_in) == (PLAIN, 5)
    assert list(trainer(dataset(PLAIN, False), dataset(PLAIN, is_stream), as_chat=True).eval_dataset) == CHATS


@pytest.mark.parametrize("rows", [PLAIN, CHATS, ANSWERED], ids=["plain", "chats", "answered"])
def test_a_stream_keeps_its_features_and_gives_the_rows_of_the_dataset(trainer, rows):
    settings = {"dataset_columns": {"solution": "answer"}}
    stream, stored = (trainer(dataset(rows, own), None, **settings).train_dataset for own in (True, False))
    assert stream.features["level"] == LEVELS
    assert (list(stream), set(stream.features)) == (list(stored), set(stored.features))


def test_a_prompt_that_differs_from_the_given_one_is_found_by_the_sample_check(small, monkeypatch):
    given = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Count to {number}."}]} for number in range(9)])
    assert arrowfeed.prepare_dataset(given, small, "grpo").report.check.startswith("same ids as TRL")
    original = prompts.json_array
    monkeypatch.setattr(prompts, "json_array", lambda chats: original([[*chat, *chat] for chat in chats]))
    with pytest.warns(UserWarning, match="the prompts differ"):
        prepared = arrowfeed.prepare_dataset(given.select(range(8)), small, "grpo")
    assert (prepared.report.path, prepared.dataset.to_list()) == ("host", given.to_list()[:8])


def test_an_evaluation_set_gets_the_answers_that_dataset_columns_names(trainer):
    rows = dataset([row | {"solution": "right"} for row in PLAIN], is_stream=False)
    built = trainer(rows, rows, dataset_columns={"answer": "solution"})
    assert set(built.eval_dataset["answer"]) == set(built.train_dataset["answer"]) == {"right"}
