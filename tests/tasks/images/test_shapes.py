"""However a file writes its images, the rows are the same. What cannot be trained is named by file and line."""

import base64
import csv
import io
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import fsspec
import pytest
import torch
from datasets import Dataset
from PIL import Image

import arrowfeed
from arrowfeed import DataError
from arrowfeed.engine.load import stream_data
from arrowfeed.io.compat import stream_of
from tests.images import picture, processor_of
from tests.schema.forms import write_jsonl
from tests.trainers.trl.both import assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:.* are dropped")
ANSWER = assistant("A pier.")
ASKED, TEXT_ONLY = [user("What is it?"), ANSWER], {"messages": [user("Hello"), assistant("Hi")]}


@pytest.fixture(scope="module")
def processor():
    return processor_of("qwen2_5_vl")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "pictures").mkdir(parents=True)
    picture(0, (40, 24)).save(tmp_path / "data" / "pictures" / "a é.png")
    return tmp_path / "data"


def prepared(data, processor, **settings):
    result = arrowfeed.prepare_dataset(data, processor, **{"print_report": False, "disable_tqdm": True, **settings})
    assert result.report.path == "fast"
    return result


def batch_of(result):
    return result.collator(list(result.dataset))


def assert_same(result, expected):
    torch.testing.assert_close(batch_of(result), batch_of(expected), rtol=0, atol=0)


def in_parts(image):
    return {"messages": [user([image, {"type": "text", "text": "What is it?"}]), ANSWER]}


def spellings(path, data):
    speakers = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A pier."}]
    url, gemini = f"data:image/png;base64,{data}", [{"inlineData": {"mimeType": "image/png", "data": data}}]
    return {
        "image column": {"messages": ASKED, "image": path},
        "another letter case": {"messages": ASKED, "Images": [path]},
        "backslashes": {"messages": ASKED, "image": path.replace("/", "\\")},
        "data URL": {"messages": ASKED, "images": [url]},
        "bare base64": {"messages": ASKED, "images": [data]},
        "placeholder": in_parts({"type": "image", "text": None, "index": 0}) | {"images": [path]},
        "ShareGPT": {"conversations": speakers, "image": path},
        "LLaMA-Factory": {"messages": [user("<image>What is it?"), ANSWER], "images": [path], "videos": []},
        "transformers": in_parts({"type": "image", "image": path}),
        "Ollama": {"messages": [ASKED[0] | {"images": [path]}, ANSWER]},
        "beside metadata": {"messages": ASKED, "image": path, "video": "lecture 3"},
        "OpenAI": in_parts({"type": "image_url", "image_url": {"url": path, "detail": "high"}}),
        "OpenAI with data": in_parts({"type": "image_url", "image_url": {"url": url}}),
        "Responses": in_parts({"type": "input_image", "image_url": url}),
        "Anthropic": in_parts({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
        "Anthropic URL": in_parts({"type": "image", "source": {"type": "url", "url": path}}),
        "Bedrock": in_parts({"image": {"format": "png", "source": {"bytes": data}}}),
        "Gemini": {"contents": [{"role": "user", "parts": [*gemini, {"text": "What is it?"}]}, ANSWER]},
    }


@pytest.fixture
def expected(folder, processor):
    return prepared(Dataset.from_list([{"messages": ASKED, "images": [str(folder / "pictures/a é.png")]}]), processor)


@pytest.mark.parametrize("name", spellings("", ""))
def test_each_spelling_gives_the_same_batch(folder, processor, expected, name):
    data = base64.b64encode((folder / "pictures/a é.png").read_bytes()).decode()
    result = prepared(write_jsonl(folder / "rows.jsonl", [spellings("pictures/a é.png", data)[name]]), processor)
    assert result.report.check.startswith("same ids, labels and pixels")
    assert (result.report.images, result.report.image_tokens) == (1, 15)
    assert_same(result, expected)


def test_a_csv_with_columns_of_its_own(folder, processor, expected):
    with (folder / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Photo", "q", "a"], [json.dumps(["pictures/a é.png"]), "What is it?", "A pier."]])
    settings = {"dataset_columns": "images=Photo,prompt=q,completion=a", "completion_only_loss": False}
    assert_same(prepared(folder / "rows.csv", processor, as_chat=True, **settings), expected)
    with pytest.raises(DataError, match=r"line 2.*1 images.*0 times.*as_chat=True"):
        prepared(folder / "rows.csv", processor, **settings)


@pytest.mark.parametrize("form", ["in memory", "saved", "parquet", "stream", "stream of objects"])
def test_images_that_a_dataset_embeds(folder, processor, expected, form, monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.load.MEMORY_BYTES", 0)
    monkeypatch.setattr("arrowfeed.core.mapped._TICK_NS", 0)
    rows = [{"messages": ASKED, "images": [each]} for each in (picture(1), picture(0, (40, 24)))]
    data = Dataset.from_list(rows)
    if form == "saved":
        data.save_to_disk(folder / "saved")
        data = datasets.load_from_disk(folder / "saved")
    if form == "parquet":
        data.to_parquet(folder / "rows.parquet")
        data = arrowfeed.load_data(folder / "rows.parquet")
    data = data.select([1, 0]).select([0])
    streams = {"stream": data.to_iterable_dataset, "stream of objects": lambda: stream_of(lambda: enumerate(rows[1:]))}
    result = prepared(streams.get(form, lambda: data)(), processor)
    assert_same(result, expected)
    if form in ("saved", "parquet"):  # The cache does not copy them, and a prepared folder does.
        assert "#bytes=" in result.dataset[0]["image_refs"][0]
        result.save(folder / "ready")
        again = prepared(folder / "ready", processor)
        assert again.dataset[0]["image_refs"][0].startswith("data:")
        assert_same(again, expected)


def test_paths_start_at_each_rows_own_file_and_outlive_a_map(folder, processor, expected, monkeypatch):
    (other := folder.parent / "other" / "pictures").mkdir(parents=True)
    picture(5, (16, 16)).save(other / "a é.png")
    row = {"messages": ASKED, "image": "pictures/a é.png"}
    files = [write_jsonl(place / "rows.jsonl", [row]) for place in (folder, other.parent)]
    both = arrowfeed.load_data(files).select([1, 0])
    assert prepared(both, processor).dataset["image_tokens"] == [[4], [15]]
    with pytest.raises(DataError, match=r"could be .*data.* or .*other.*image_dir"):
        prepared(both.map(lambda row: {"more": 1}), processor)
    assert_same(prepared(arrowfeed.load_data(files[0]).map(lambda row: {"more": 1}), processor), expected)
    assert_same(prepared(stream_data(files[0], on_bad_row="error"), processor), expected)
    assert_same(prepared(files[1], processor, image_dir=folder), expected)
    monkeypatch.chdir(folder)
    assert_same(prepared(write_jsonl(folder.parent / "rows.jsonl", [row]), processor), expected)


def test_paths_start_at_a_url_too(folder, processor, expected):
    files = fsspec.filesystem("memory")
    files.pipe("/bucket/pictures/a.png", (folder / "pictures/a é.png").read_bytes())
    files.pipe("/bucket/rows.jsonl", json.dumps({"messages": ASKED, "image": "pictures/a.png"}).encode())
    try:
        assert_same(prepared("memory://bucket/rows.jsonl", processor), expected)
    finally:
        files.rm("/bucket", recursive=True)


def test_a_web_address_is_fetched_only_if_asked_for(folder, processor, expected):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/pictures/a%20%C3%A9.png?size=large"
        for refused in (url, f"simplecache::{url}", f"alpha:{url}", url.upper(), "a.png"):
            with pytest.raises(DataError, match=r"is on the web.*fetch_images=True"):
                prepared(Dataset.from_list([{"messages": ASKED, "image": refused}]), processor, image_dir=url)
        assert not requests
        assert_same(
            prepared(Dataset.from_list([{"messages": ASKED, "image": url}]), processor, fetch_images=True), expected
        )
        server.shutdown()


def test_one_image_far_into_a_file_of_text_is_found(folder, processor):
    rows = [TEXT_ONLY] * 500 + [in_parts({"type": "image_url", "image_url": {"url": "pictures/a é.png"}})]
    result = prepared(write_jsonl(folder / "rows.jsonl", rows), processor)
    assert [len(own) for own in result.dataset["image_refs"]] == [0] * 500 + [1]


def test_a_tools_records_about_images_are_text(folder, processor):
    call = {"type": "function", "function": {"name": "draw", "arguments": {"image": {"type": "image"}}}}
    rows = [{"messages": [user('"image"'), assistant("", tool_calls=[call])]}, TEXT_ONLY]
    assert "image_refs" not in prepared(write_jsonl(folder / "rows.jsonl", rows), processor_of("qwen3_vl")).dataset[0]


@pytest.mark.parametrize("metadata", [{"video": "lecture 3"}, {"Image": "ubuntu:22.04"}, {"audio": None}])
def test_metadata_with_the_name_of_a_medium_is_not_taken_for_one(processor, metadata):
    assert "image_refs" not in prepared(Dataset.from_list([TEXT_ONLY | metadata]), processor).dataset[0]


def test_a_video_far_into_a_file_of_text_is_refused(folder, processor):
    with pytest.raises(DataError, match=r"line 41, column 'video': the row has video"):
        prepared(write_jsonl(folder / "rows.jsonl", [TEXT_ONLY] * 40 + [TEXT_ONLY | {"video": "a.mp4"}]), processor)


@pytest.mark.parametrize("cell", ["pictures/a é.png", ["a.JPG"], picture(0)], ids=["path", "list", "object"])
def test_images_under_another_name_are_not_left_out_in_silence(folder, processor, cell):
    data = Dataset.from_list([{"messages": ASKED, "file_name": cell}])
    for given in (data, data.to_iterable_dataset()):
        with pytest.warns(UserWarning, match='holds images.*add "images": "file_name" to dataset_columns'):
            prepared(given, processor)
    with pytest.raises(DataError, match="takes the images from 'filename', but the columns are"):
        prepared(data, processor, dataset_columns={"images": "filename"})


def _cut_short(path, kind):
    picture(0, (200, 200)).save(data := io.BytesIO(), kind)
    path.write_bytes(data.getvalue()[:-900])


BAD = {
    "missing": ({"image": "pictures/none.png"}, "'image'.*pictures/none.png does not exist"),
    "not an image": ({"image": "rows.jsonl"}, "rows.jsonl is in no format"),
    "a folder": ({"image": "pictures"}, "a folder"),
    **{f"half a {kind}": ({"image": f"half.{kind}"}, "cannot be read") for kind in ("jpeg", "png", "webp", "tiff")},
    "oversized": ({"image": "large.png"}, "more than 50,000 pixels"),
    "too thin": ({"image": "thin.png"}, "refuses an image of 900 x 2"),
    "a number": ({"image": 3}, "an image is a number"),
    "a null in the list": ({"images": [None]}, "an image is null"),
    "a blank in the list": ({"images": [" "]}, "empty entry"),
    "more marks": ({"messages": [user("<image><image>"), ANSWER]}, "2 <image> marks, but the row has 1 images"),
    "a mark alone": ({"messages": [user("<image>"), ANSWER], "image": None}, "1 <image> marks, but the row has 0"),
    "more parts": (in_parts({"type": "image"}) | {"image": None}, "1 image parts without a path, but the row has 0"),
    "the model's token": ({"messages": [user("<|image_pad|>"), ANSWER]}, r"has the mark <\|image_pad\|> 2 times"),
    "a video column": ({"videos": ["a.mp4"]}, "'videos': the row has video"),
    "twice": (in_parts({"type": "image", "url": "pictures/a é.png"}), "both in its messages and in a column"),
    "for one answer": ({"rejected_images": ["a.png"]}, "other images for its rejected answer"),
    "a video part": (in_parts({"type": "video_url", "video_url": {"url": "a.mp4"}}), "Remove the video"),
    "an audio part": (in_parts({"type": "input_audio", "input_audio": {"data": "AA=="}}), "Remove the audio"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("change", "said"), BAD.values(), ids=BAD)
def test_a_bad_row_is_named_by_file_and_line_or_skipped(folder, processor, change, said, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    picture(0, (300, 200)).save(folder / "large.png")
    picture(0, (900, 2)).save(folder / "thin.png")
    for kind in ("jpeg", "png", "webp", "tiff"):
        _cut_short(folder / f"half.{kind}", kind)
    good = {"messages": ASKED, "image": "pictures/a é.png"}
    file = write_jsonl(folder / "rows.jsonl", [good, good | change, good])
    with pytest.raises(DataError, match=f"rows.jsonl line 2.*{said}"):
        prepared(file, processor)
    result = prepared(file, processor, on_bad_row="skip")
    assert (result.report.dropped, result.report.images, len(result.dataset)) == ({"bad row": 1}, 2, 2)


def test_the_cache_follows_the_image_files(folder, processor, monkeypatch):
    monkeypatch.setattr("arrowfeed.core.mapped._TICK_NS", 0)
    for number in range(70):
        picture(number, (16, 16)).save(folder / f"{number}.png")
    file = write_jsonl(folder / "rows.jsonl", [{"messages": ASKED, "image": f"{number}.png"} for number in range(71)])
    first = prepared(file, processor, on_bad_row="skip")
    with monkeypatch.context() as patches:
        opened, real = [], Image.open
        patches.setattr(Image, "open", lambda file: opened.append(file) or real(file))
        assert prepared(file, processor, on_bad_row="skip").report.shards_built == 0
        assert len(opened) < 8
    picture(0, (40, 24)).save(folder / "3.png")
    picture(0, (16, 16)).save(folder / "70.png")
    with pytest.raises(DataError, match=r"4 image tokens, but the image .*3.png now needs 15"):
        batch_of(first)
    assert prepared(file, processor).report.image_tokens == 70 * 4 + 15


def test_rows_with_other_images_are_no_duplicates(folder, processor):
    picture(1).save(folder / "b.png")
    rows = [{"messages": ASKED, "image": name} for name in ("b.png", "pictures/a é.png", "b.png", None)]
    for dedup in ("exact", "near"):
        result = prepared(write_jsonl(folder / "rows.jsonl", rows), processor, dedup=dedup)
        assert [removal.row[-6:] for removal in result.report.removed] == ["line 3"]


@pytest.mark.parametrize("is_stream", [False, True])
def test_images_that_are_named_by_marks_stand_where_their_marks_do(processor, folder, is_stream):
    picture(1, (24, 56)).save(folder / "b.png")
    named = {"<image_00>": "pictures/a é.png", "<image_01>": "b.png"}
    row = {"image": named, "messages": [user("<image_01> or <image_00>?"), ANSWER]}
    plain = {"images": list(named.values())[::-1], "messages": [user("<image> or <image>?"), ANSWER]}
    path = write_jsonl(folder / "named.jsonl", [row])
    result = prepared(stream_data(path, on_bad_row="error") if is_stream else path, processor)
    assert_same(result, prepared(write_jsonl(folder / "plain.jsonl", [plain]), processor))


@pytest.mark.parametrize(
    ("images", "said"), [({"<image_00>": "a.png"}, "the mark '<image_01>'"), ({"left": "a.png"}, "none gives a path")]
)
def test_named_images_that_do_not_match_the_text_are_a_bad_row(processor, folder, images, said):
    row = {"image": images, "messages": [user("<image_00> or <image_01>?"), ANSWER]}
    with pytest.raises(DataError, match=f"line 1.*{said}"):
        prepared(write_jsonl(folder / "named.jsonl", [row]), processor)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "uri", "modality": "image", "mime_type": "image/png", "uri": "pictures/a é.png"},
        {"type": "image_path", "content": "pictures/a é.png"},
    ],
)
def test_the_image_parts_of_opentelemetry_and_oumi(processor, folder, part):
    plain = in_parts({"type": "image", "image": "pictures/a é.png"})
    given, wanted = (
        write_jsonl(folder / name, [row]) for name, row in (("a.jsonl", in_parts(part)), ("b.jsonl", plain))
    )
    assert_same(prepared(given, processor), prepared(wanted, processor))
