"""Models that take images: text takes the fast path with TRL's ids, and images never train without their pixels."""

import json
import random

import pytest
from datasets import Dataset
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor

import arrowfeed
from arrowfeed import DataError
from arrowfeed.cli.main import main
from tests.images import gemma3_processor, save_image_model, tiny_gemma3
from tests.schema.dialects import conversation, sharegpt
from tests.schema.forms import write_jsonl
from tests.support import skip_before
from tests.trainers.trl import both
from tests.trainers.trl.both import assistant, build, documents, examples, rows_of, user

pytestmark = pytest.mark.filterwarnings("ignore:The data has", "ignore:For .* rows", "ignore:max_length=")

CHAT = [user("What is it?"), assistant("A pier.")]


def built(side, rows, processor, kind="SFT", **settings):
    given = {} if kind == "SFT" else {"ref_model": tiny_gemma3(processor)}
    return side(rows, processor, model=tiny_gemma3(processor), kind=kind, given=given, **settings)


def adding_bos(processor):
    tokenizer = processor.tokenizer
    special = [(tokenizer.eos_token, tokenizer.eos_token_id)]
    tokenizer.bos_token = tokenizer.eos_token  # So that ChatML's text does not start with it.
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tokenizer.bos_token} $A", special_tokens=special)
    return processor


@pytest.mark.parametrize("bos", [False, True], ids=["no BOS", "BOS"])
@pytest.mark.parametrize(
    ("template", "shape", "assistant_only"),
    [
        ("gemma3", "chat", True),
        ("gemma3", "text", False),
        ("gemma3", "text_pairs", False),
        ("gemma4_v10", "chat_pairs", False),
        ("qwen3_5_think", "chat", True),
        ("qwen3_5_think", "chat_pairs", False),
        ("smolvlm", "chat", False),
    ],
)
def test_text_gets_trls_ids_and_labels(template, shape, assistant_only, bos):
    processor = adding_bos(gemma3_processor(template)) if bos else gemma3_processor(template)
    rows = [row for row in rows_of(shape, 20) if "<|im_end|>" not in str(row)]
    mine, theirs = (
        built(side, rows, processor, assistant_only_loss=assistant_only) for side in (both.ours, both.stock)
    )
    assert examples(mine.train_dataset) == examples(theirs.train_dataset)
    assert mine.processing_class is processor


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_preferences_get_trls_ids(kind):
    processor = adding_bos(gemma3_processor("qwen3_5_think"))
    rows = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": CHAT[1:]} for row in rows_of("chat_pairs", 9)
    ]
    mine, theirs = (built(side, rows, processor, kind).train_dataset for side in (both.ours, both.stock))
    columns = [name for name in theirs.column_names if name.endswith("_ids")]
    assert mine.select_columns(columns).to_list() == theirs.select_columns(columns).to_list()


def test_packed_text_holds_trls_documents():
    processor, settings = gemma3_processor(), {"packing": True, "max_length": 256}
    mine, theirs = (built(side, rows_of("chat"), processor, **settings) for side in (both.ours, both.stock))
    assert documents(mine.train_dataset) == documents(theirs.train_dataset)


@pytest.mark.parametrize(
    ("template", "role", "text"),
    [("gemma4_v2", "system", "system\nBe brief.<"), ("gemma4_v10", "developer", "system\nBe brief.")],
)
def test_what_trl_miswrites_or_refuses_for_a_processor_is_a_listed_difference(template, role, text, recwarn):
    processor = gemma3_processor(template)
    rows = [{"messages": [{"role": role, "content": "Be brief."}, *CHAT]}]
    trainer = built(lambda *args, **settings: build(arrowfeed, *args, **settings), rows, processor)
    assert text in processor.tokenizer.decode(trainer.train_dataset[0]["input_ids"])
    assert trainer.prepare_reports["train"].path == "fast"
    assert not [each for each in recwarn if "TRL" in str(each.message)]


def test_without_the_fast_path_trls_collator_trains_images():
    data = Dataset.from_list([{"messages": CHAT, "images": [Image.new("RGB", (16, 16))]}] * 2)
    processor = gemma3_processor()
    trainer = build(arrowfeed, data, processor, model=tiny_gemma3(processor), max_steps=1, fast_prepare=False)
    assert "vision data" in trainer.prepare_reports["train"].reason
    assert "pixel_values" in next(iter(trainer.get_train_dataloader()))
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (
            {"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), assistant([])]},
            "row 0.*'image_url'",
        ),
        (
            {"conversations": [{"from": "human", "value": "<image>Hi"}], "image": "a.png"},
            "'image'.*not in TRL's layout",
        ),
        ({"messages": [{"role": "human", "content": "Hi"}], "images": ["a.png"]}, "'images'.*not in TRL's layout"),
    ],
)
def test_kto_refuses_images_that_trls_collator_cannot_read(row, said):
    with pytest.raises(DataError, match=said):
        built(both.ours, [row | {"label": True}], gemma3_processor(), "KTO")


def test_images_in_any_layout_go_to_the_users_own_collator():
    rows, processor = [{"question": "What is it?", "caption": "A pier.", "image": "a.png"}], gemma3_processor()
    trainer = build(arrowfeed, rows, processor, model=tiny_gemma3(processor), given={"data_collator": list})
    assert (trainer.train_dataset.to_list(), trainer.data_collator) == (rows, list)


@pytest.mark.parametrize("text_only", [False, True])
def test_the_commands_agree_on_sharegpt_and_save_the_processor(tmp_path, capsys, text_only):
    skip_before("transformers", 5, 27, because="Gemma 3 cannot train on text without token_type_ids")
    processor_folder = save_image_model(tmp_path / "model", "qwen3_5_think")
    rng = random.Random(0)
    rows = [sharegpt(conversation(rng, reasons=False, speaks_beside_calls=False)) for _ in range(8)]
    flags = ["--model_name_or_path", processor_folder, "--dataset_name", str(write_jsonl(tmp_path / "a.jsonl", rows))]
    flags += ["--text_only"] * text_only
    main(["inspect", *flags, "--json"])
    report = json.loads(capsys.readouterr().out)["report"]
    assert (report["path"], report["rows_out"]) == ("fast", 8)
    main(
        ["sft", *flags, "--output_dir", str(tmp_path / "out"), "--max_steps", "1", "--per_device_train_batch_size", "1"]
    )
    printed = capsys.readouterr().err
    assert "path       fast" in printed
    assert "from the cache" in printed
    for folder in (tmp_path / "out", tmp_path / "out" / "checkpoint-1"):
        saved = AutoProcessor.from_pretrained(folder)
        assert (saved.image_seq_length, bool(saved.chat_template)) == (4, True)
