"""Parts and weights lie behind the tokens that an image has become."""

import pytest

from arrowfeed.core.names import ChatPart
from tests.images import picture, processor_of
from tests.schema.forms import write_jsonl
from tests.tasks.checks import prepared, say
from tests.tasks.spans import by_part, weights_of


@pytest.mark.parametrize(
    ("is_paired", "weight", "settings"),
    [(False, 1, {}), (False, 0.5, {}), (False, 0.5, {"assistant_only_loss": True}), (True, 1, {}), (True, 0.5, {})],
)
def test_an_answer_after_an_image_has_its_parts_and_its_weight(tmp_path, is_paired, weight, settings):
    picture(0, (96, 64)).save(tmp_path / "a.png")
    asked, answer = [say("user", "What is it?")], [say("assistant", "<think>Wood.</think> A pier.", weight=weight)]
    row = {"prompt": asked, "completion": answer} if is_paired else {"messages": asked + answer}
    file = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": "a.png"}])
    outcome = prepared(str(file), processor_of("qwen2_5_vl"), **settings)
    parts = by_part(outcome)
    assert (parts[ChatPart.REASONING], parts[ChatPart.ANSWER]) == ("<think>Wood.</think>", " A pier.<|im_end|>\n")
    assert weights_of(outcome, "<think>Wood.</think> A pier.<|im_end|>") == [weight]
