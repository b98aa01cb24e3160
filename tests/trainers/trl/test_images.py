"""Training on images: TRL's batches, and the same loss and gradients when packed."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig
from safetensors.torch import load_file
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import arrowfeed
from arrowfeed.hosts.compat import MASKS_BESIDE_IMAGES
from arrowfeed.training.images import ImageCollator
from tests.images import FAMILIES, image_chats, model_of, picture, processor_of, qwen_processor
from tests.schema.forms import write_jsonl
from tests.support import run_ranks
from tests.trainers.trl import both, images_script
from tests.trainers.trl.both import assistant, build, user

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:max_length=")
families = pytest.mark.parametrize("family", FAMILIES)


def built(side, family, rows, kind="SFT", processor=None, given=None, **settings):
    processor = processor or processor_of(family)
    given = (given or {}) | ({"ref_model": model_of(family, processor)} if kind == "DPO" else {})
    settings = {"pad_to_multiple_of": None, "gradient_checkpointing": False, **settings}
    return side(rows, processor, model=model_of(family, processor), kind=kind, given=given, **settings)


def batch_of(trainer, rows=None):
    dataset = trainer.train_dataset
    return trainer.data_collator([dataset[row] for row in rows or range(len(dataset))])


def assert_same_batch(mine, theirs):
    assert mine.keys() == theirs.keys()
    for name, value in theirs.items():
        is_real = theirs["attention_mask"].bool() if name == "input_ids" else ...
        assert torch.equal(mine[name][is_real], value[is_real]), name


def as_pairs(rows):
    return [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "images": row["images"]} for row in rows
    ]


def as_preferences(rows):
    return [
        {"chosen": row.pop("completion"), "rejected": [assistant("No idea at all.")]} | row for row in as_pairs(rows)
    ]


def loss_and_gradients(trainer):
    """Over the whole dataset, by the trainer's own loss."""
    model, batch = trainer.model.train(), batch_of(trainer)
    loss = trainer.compute_loss(model, batch)
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@families
@pytest.mark.parametrize("form", ["chat", "answers only", "pairs", "preferences"])
@pytest.mark.slow(every=3)
def test_a_batch_is_that_of_trls_collator(tmp_path, family, form):
    if form == "answers only" and not MASKS_BESIDE_IMAGES:
        pytest.skip("this release of transformers has no assistant_only_loss for images")
    rows = {"pairs": as_pairs, "preferences": as_preferences}.get(form, list)(image_chats(tmp_path))
    settings = {"answers only": {"assistant_only_loss": True}, "preferences": {"kind": "DPO"}}.get(form, {})
    mine, theirs = (built(side, family, rows, **settings) for side in (both.ours, both.stock))
    assert "pixels as TRL on a sample of 2" in mine.prepare_reports["train"].check
    for chosen in (None, [2, 6]):  # The second batch has no image.
        assert_same_batch(batch_of(mine, chosen), batch_of(theirs, chosen))


@families
@pytest.mark.parametrize(
    "packing",
    [{"packing": True}, {"packing": True, "max_images": 2, "pad_to_multiple_of": 16}, {"padding_free": True}],
    ids=["tokens", "images", "padding-free"],
)
@pytest.mark.slow(every=2)
def test_packed_loss_and_gradients_are_those_of_stock_trl(tmp_path, family, packing):
    rows, limit = as_pairs(image_chats(tmp_path)), 400 if "packing" in packing else None
    packed = built(both.ours, family, rows, max_length=limit, **packing)
    assert "attention_mask" not in batch_of(packed)
    assert "padding_free" in packing or 1 < len(packed.train_dataset) < len(rows)
    (loss, gradients), (expected, theirs) = map(loss_and_gradients, [packed, built(both.stock, family, rows)])
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    assert any("vis" in name and gradient.abs().max() > 1e-4 for name, gradient in gradients.items())
    torch.testing.assert_close(gradients, theirs, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("given_as", ["object", "path"])
@pytest.mark.parametrize("mode", ["RGBA", "L", "P"])
def test_pixels_are_trls_in_any_colour_mode(tmp_path, mode, given_as):
    if given_as == "object" and mode != "RGBA" and not MASKS_BESIDE_IMAGES:
        pytest.skip("the processor of this release fails on such an object")
    (image := picture(0, mode=mode)).save(path := str(tmp_path / "a.png"))
    if mode == "P":  # `datasets` stores such an object as TIFF, whose palette has no transparency.
        image.putpalette(image.getpalette("RGB"))
    rows = [{"messages": [user("What?"), assistant("Noise.")], "images": [path if given_as == "path" else image]}]
    assert_same_batch(*(batch_of(built(side, "smolvlm", rows)) for side in (both.ours, both.stock)))


@pytest.mark.parametrize("form", ["text", "pairs"])
def test_plain_text_is_trls_too(tmp_path, form):
    texts = {"text": "<image> a pier"} if form == "text" else {"prompt": "<image> a ", "completion": "pier"}
    rows = [texts | {"images": row["images"]} for row in image_chats(tmp_path, 4)[::3]]
    with pytest.warns(UserWarning, match="gets no EOS"):
        assert_same_batch(*(batch_of(built(side, "llava", rows)) for side in (both.ours, both.stock)))


@pytest.mark.parametrize(
    "settings",
    [{}, {"truncation_mode": "keep_end"}, {"packing": True}, {"packing": True, "packing_strategy": "bfd_split"}],
    ids=["start", "end", "packed", "split"],
)
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
@pytest.mark.filterwarnings("ignore:.* are dropped")
@pytest.mark.slow(every=3)
def test_no_length_cuts_inside_an_image(tmp_path, family, settings):
    rows, processor = Dataset.from_list(image_chats(tmp_path)), processor_of(family)
    model, cut, dropped = model_of(family, processor), 0, 0
    for limit in range(17, 130, 14):
        result = arrowfeed.prepare_dataset(rows, processor, max_length=limit, print_report=False, **settings)
        batch, report = replace(result.collator, config=model.config)(list(result.dataset)), result.report
        assert max(map(len, result.dataset["input_ids"])) <= limit
        assert model(**batch).loss.isfinite()  # It compares the tokens with the images' features.
        assert report.image_tokens == (batch["input_ids"] == processor.image_token_id).sum()
        if not report.dropped:
            assert report.images + report.images_cut == 12
        cut, dropped = cut + report.images_cut, dropped + report.dropped.get("an image does not fit max_length", 0)
    assert dropped
    assert bool(cut) == ("packing_strategy" not in settings)


def test_too_many_images_are_cut_dropped_or_refused(tmp_path):
    prepare = partial(arrowfeed.prepare_dataset, Dataset.from_list(image_chats(tmp_path, 4)), processor_of("llava"))
    assert [len(own) for own in prepare(max_images=1).dataset["image_refs"]] == [1, 1, 0, 1]
    with pytest.warns(UserWarning, match="are dropped"):
        assert prepare(max_images=1, on_too_long="drop").report.dropped == {"longer than max_images": 1}
    with pytest.raises(arrowfeed.DataError, match=r"row 1.*2 images, and max_images is 1"):
        prepare(max_images=1, on_too_long="error")
    with pytest.raises(ValueError, match="Wrapped packing would cut inside images"):
        prepare(packing=True, packing_strategy="wrapped")


@pytest.mark.filterwarnings("ignore:.* are dropped")
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_dpo_drops_the_pairs_whose_cut_would_reach_an_image(tmp_path, mode):
    rows = as_preferences(image_chats(tmp_path))
    trainer = built(both.ours, "qwen2_5_vl", rows, "DPO", max_length=90, truncation_mode=mode)
    assert 0 < trainer.prepare_reports["train"].images < 12
    assert trainer.compute_loss(trainer.model, batch_of(trainer)).isfinite()


def test_dpo_refuses_an_image_in_an_answer(tmp_path):
    [row] = as_preferences(image_chats(tmp_path, 1))
    row["chosen"] = [assistant("See <image>")]
    with pytest.raises(arrowfeed.DataError, match=r"row 0.*not in the prompt"):
        built(both.ours, "gemma3", [row], "DPO")


def test_each_piece_of_a_split_conversation_has_its_own_images(tmp_path):
    processor = qwen_processor("qwen3_5_think")
    paths = image_chats(tmp_path, 2)[1]["images"]
    turns = [each for n in "12" for each in (user(f"<image>Q{n}"), assistant(f"A{n}", reasoning_content=f"R{n}"))]
    data = Dataset.from_list([{"messages": turns, "images": paths}])
    result = arrowfeed.prepare_dataset(data, processor, split_turns=True)
    assert result.dataset["image_refs"] == [paths[:1], paths]
    trained = [processor.decode([label for label in row if label >= 0]) for row in result.dataset["labels"]]
    assert [[word in text for word in ("R1", "R2", "image_pad")] for text in trained] == [[1, 0, 0], [0, 1, 0]]
    by_default = arrowfeed.prepare_dataset(data, processor, assistant_only_loss=True)
    assert list(by_default.dataset) == list(result.dataset)
    with pytest.warns(UserWarning, match="images' own tokens"):
        all_tokens = arrowfeed.prepare_dataset(data, processor).dataset
    trained = [processor.decode([label for label in row if label >= 0]) for row in all_tokens["labels"]]
    assert [re.findall(r"[QRA]\d", text) for text in trained] == [["Q1", "R1", "A1"], ["Q2", "R2", "A2"]]


def test_tools_are_written_beside_images(tmp_path):
    tools = [{"type": "function", "function": {"name": "measure", "parameters": {}}}]
    trainer = built(both.ours, "qwen3_vl", [row | {"tools": json.dumps(tools)} for row in image_chats(tmp_path, 2)])
    assert "measure" in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_a_mixture_of_text_and_images_trains_and_evaluates(tmp_path, packing, streamed):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": f"Plain words, number {row}."} for row in range(9)])
    pictures = arrowfeed.load_data(write_jsonl(tmp_path / "pictures.jsonl", image_chats(tmp_path)))
    sources = [{"path": text}, {"path": pictures.to_iterable_dataset() if streamed else pictures, "alias": "seen"}]
    settings = {"packing": packing, "max_length": 300, "max_steps": 2, "per_device_train_batch_size": 2}
    trainer = built(
        partial(build, arrowfeed), "qwen2_5_vl", tuple(sources), dataloader_num_workers=streamed, **settings
    )
    rows = list(trainer.train_dataset)
    assert sum(len(row["image_refs"]) for row in rows) == trainer.prepare_reports["train"].images == 12
    assert trainer.train().training_loss > 0
    assert trainer.evaluate(str(tmp_path / "pictures.jsonl"))["eval_loss"] > 0
    assert len(trainer.predict(pictures.select(range(3))).predictions) == 3


def test_text_beside_images_must_not_hold_their_token(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "Fine."}, {"text": "An SVG has <image> tags."}])
    with pytest.raises(arrowfeed.DataError, match=r"text.jsonl line 2.*holds the image token"):
        arrowfeed.prepare_dataset([{"path": text}, Dataset.from_list(image_chats(tmp_path))], processor_of("llava"))


def test_a_trainer_of_text_evaluates_on_images(tmp_path):
    rows = image_chats(tmp_path, 4)
    trainer = built(both.ours, "gemma3", [{"messages": row["messages"]} for row in rows])
    expected = built(both.stock, "gemma3", rows).evaluate(Dataset.from_list(rows))["eval_loss"]
    assert trainer.evaluate(Dataset.from_list(rows))["eval_loss"] == pytest.approx(expected, rel=1e-6)


def test_tokens_with_several_positions_are_counted_once(tmp_path):
    trainer = built(both.ours, "qwen3_vl", image_chats(tmp_path), padding_free=True, max_length=None)
    assert batch_of(trainer)["position_ids"].shape == (4, 1, tokens := trainer.prepare_reports["train"].tokens_out)
    loss_and_gradients(trainer)
    trainer.log({})
    assert trainer.state.log_history[-1]["num_tokens"] == tokens


def _without_positions(monkeypatch):
    monkeypatch.setattr(ImageCollator, "_packed_positions", lambda self, batch: batch["position_ids"].expand(4, -1, -1))


def _without_parting(monkeypatch):
    real = ImageCollator._packed_positions
    monkeypatch.setattr(ImageCollator, "_packed_positions", lambda self, batch: real(self, batch)[1:])


@pytest.mark.parametrize("fault", [_without_positions, _without_parting])
def test_a_model_that_cannot_pack_is_told_so_before_preparation_and_trains_unpacked(tmp_path, monkeypatch, fault):
    fault(monkeypatch)
    rows = image_chats(tmp_path)
    with (
        pytest.warns(UserWarning, match="qwen3_vl models give other results"),
        pytest.raises(arrowfeed.DataError, match="does not exist"),
    ):
        built(both.ours, "qwen3_vl", [rows[0] | {"images": ["none.png"]}], packing=True)
    with pytest.warns(UserWarning, match="trains unpacked"):
        trainer = built(both.ours, "qwen3_vl", rows, packing=True)
    assert_same_batch(batch_of(trainer), batch_of(built(both.stock, "qwen3_vl", rows)))


def test_when_the_sample_differs_trls_collator_takes_over(tmp_path, monkeypatch):
    real = DataCollatorForVisionLanguageModeling.torch_call

    def darker(self, examples):
        batch = real(self, examples)
        return batch | {"pixel_values": batch["pixel_values"] / 2} if "pixel_values" in batch else batch

    monkeypatch.setattr(DataCollatorForVisionLanguageModeling, "torch_call", darker)
    with pytest.warns(UserWarning, match="TRL's own collator prepares the images.*pixel_values differ"):
        trainer = built(partial(build, arrowfeed), "llava", image_chats(tmp_path), packing=True, max_steps=1)
    assert (type(trainer.data_collator), trainer.prepare_reports["train"].path) == (
        DataCollatorForVisionLanguageModeling,
        "host",
    )
    assert trainer.train().training_loss > 0


def test_flash_attention_is_refused_where_images_are_attended_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr("arrowfeed.trainers.trl.images.attention_of", lambda config: "flash_attention_2")
    built(both.ours, "llava", image_chats(tmp_path, 1))
    with pytest.raises(ValueError, match="gemma3 models attend both ways"):
        built(both.ours, "gemma3", image_chats(tmp_path, 1))


@families
@pytest.mark.parametrize("form", ["padded", "packed", "preferences"])
@pytest.mark.slow(every=2)
def test_the_blank_image_reaches_the_tower_and_changes_no_gradient(tmp_path, family, form):
    rows = image_chats(tmp_path)
    rows, settings = (
        (as_preferences(rows), {"kind": "DPO"}) if form == "preferences" else (rows, {"packing": form == "packed"})
    )
    plain, padded = (built(both.ours, family, rows[2::4], **settings) for _ in range(2))
    padded.data_collator.always_has_image = True
    (expected, few), (loss, gradients) = loss_and_gradients(plain), loss_and_gradients(padded)
    assert any("vis" in name for name in gradients.keys() - few.keys())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        gradients, {name: few.get(name, 0 * own) for name, own in gradients.items()}, rtol=1e-3, atol=1e-4
    )


def test_a_rank_without_an_image_hangs_no_other(tmp_path):
    run_ranks(2, Path(__file__).with_name("images_script.py"), tmp_path, timeout=150)
    alone = built(
        both.stock, "smolvlm", images_script.rows_in(tmp_path), **images_script.SETTINGS, per_device_train_batch_size=2
    )
    alone.train()
    for name in images_script.WAYS:
        torch.testing.assert_close(
            load_file(tmp_path / f"{name}.safetensors"), alone.model.state_dict(), rtol=1e-4, atol=1e-5
        )


def test_marks_whose_images_are_not_found_are_refused_by_a_trainer_too():
    with pytest.raises(arrowfeed.DataError, match=r"row 0.*placeholder <image>"), pytest.warns(match="holds images"):
        built(both.ours, "llava", [{"messages": [user("<image>What?"), assistant("A pier.")], "img": "a.png"}])


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_rows_that_were_prepared_elsewhere_train_with_their_pixels_or_not_at_all(tmp_path, kind):
    rows, processor = (as_pairs if kind == "SFT" else as_preferences)(image_chats(tmp_path, 4)), processor_of("llava")
    result = arrowfeed.prepare_dataset(Dataset.from_list(rows), processor, kind.lower())
    again = partial(built, partial(build, arrowfeed), "llava", result.dataset, kind, per_device_train_batch_size=4)
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}, "given": {"data_collator": result.collator}}
    for settings in [{}, *({name: value} for name, value in skipping.items() if kind == "SFT")]:
        batch = next(iter(again(**settings).get_train_dataloader()))
        assert len(batch["pixel_values"]) == (4 if kind == "SFT" else 8)
    with pytest.raises(arrowfeed.DataError, match="would be trained without their pixels"):
        again(fast_prepare=False)
    with pytest.raises(arrowfeed.DataError, match="would be trained without their pixels"):
        build(arrowfeed, result.dataset, processor.tokenizer, model=model_of("llava", processor), kind=kind)


def test_virtual_tokens_are_not_packed_and_packed_rows_are_refused_for_them(tmp_path):
    rows, prompt = (
        image_chats(tmp_path),
        {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)},
    )
    with pytest.warns(UserWarning, match="virtual tokens.*trains unpacked"):
        assert len(built(both.ours, "llava", rows, given=prompt, packing=True).train_dataset) == len(rows)
    packed = arrowfeed.prepare_dataset(Dataset.from_list(rows), processor_of("llava"), packing=True).dataset
    with pytest.raises(ValueError, match="packed already"):
        built(both.ours, "llava", packed, given=prompt, packing=True)


def test_a_stream_of_images_evaluates_beside_a_dataset(tmp_path):
    data = Dataset.from_list(image_chats(tmp_path, 4))
    trainer = built(both.ours, "qwen2_5_vl", data)
    assert trainer.evaluate(data.to_iterable_dataset())["eval_loss"] == pytest.approx(
        trainer.evaluate(data)["eval_loss"]
    )


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3", "llava"])
@pytest.mark.slow(every=2)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, family):
    settings = {"packing": True, "max_length": 300, "max_steps": 3, "per_device_train_batch_size": 1}
    settings |= {"save_strategy": "steps", "save_steps": 2, "output_dir": tmp_path / "run", "learning_rate": 0.01}
    unbroken, resumed = (built(both.ours, family, image_chats(tmp_path), **settings) for _ in range(2))
    unbroken.train()
    resumed.train(str(tmp_path / "run" / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@families
@pytest.mark.parametrize("question", ["", " ", [{"type": "image"}]], ids=["empty", "a space", "no text part"])
def test_an_image_needs_no_question(tmp_path, family, question):
    answer = "Noise." if isinstance(question, str) else [{"type": "text", "text": "Noise."}]
    rows = [image_chats(tmp_path, 1)[0] | {"messages": [user(question), assistant(answer)]}]
    assert_same_batch(*(batch_of(built(side, family, rows)) for side in (both.ours, both.stock)))


@families
@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_part_of_weight_0_is_not_trained_beside_an_image(family, assistant_only):
    parts = [{"type": "text", "text": "A boat.", "weight": 0}, {"type": "text", "text": " No, a pier."}]
    question = user([{"type": "image"}, {"type": "text", "text": "What is this?"}])
    rows = [{"messages": [question, assistant(parts)], "images": [picture(0)]}]
    processor = processor_of(family)
    made = arrowfeed.prepare_dataset(
        Dataset.from_list(rows), processor, assistant_only_loss=assistant_only, max_length=None
    )
    trained = processor.tokenizer.decode([token for token in made.dataset[0]["labels"] if token != -100])
    assert ("No, a pier." in trained, "A boat" in trained) == (True, False)
    assert made.report.check.startswith("same ids")
