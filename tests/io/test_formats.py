import bz2
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.engine.load import load_data
from arrowfeed.io import raw
from arrowfeed.io.origins import locate_row, skipped_lines

ROWS = [{"prompt": 'Café, "au" lait; 🙂', "completion": "007"}, {"prompt": "When?", "completion": "2024-01-02"}]
TEXTS = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "csv": 'prompt,completion\n"Café, ""au"" lait; 🙂",007\nWhen?,2024-01-02\n',
    "tsv": 'prompt\tcompletion\n"Café, ""au"" lait; 🙂"\t007\nWhen?\t2024-01-02\n',
    "txt": "".join(row["prompt"] + "\n" for row in ROWS),
}
COMPRESSIONS = {
    ".gz": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    ".zst": lambda data: b"".join(pa.compress(part, "zstd", asbytes=True) for part in (data[:9], data[9:])),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    "": gzip.compress,
    ".GZ": lambda data: data,
}
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_data(tmp_path / name, **options)

    return load


def expected(format):
    return [{"text": row["prompt"]} for row in ROWS] if format == "txt" else ROWS


def columnar(format, table):
    sink = io.BytesIO()
    if format == "arrow":
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    else:
        (pyarrow.parquet.write_table if format == "parquet" else pyarrow.feather.write_feather)(table, sink)
    return sink.getvalue()


def content_of(format):
    return TEXTS[format].encode() if format in TEXTS else columnar(format, pa.Table.from_pylist(ROWS))


@pytest.mark.parametrize("suffix", COMPRESSIONS)
@pytest.mark.parametrize("format", [*TEXTS, "parquet", "arrow", "feather"])
def test_every_format_loads_under_every_compression_whatever_the_name_says(format, suffix, load):
    assert list(load(f"a.{format}{suffix}", COMPRESSIONS[suffix](content_of(format)))) == expected(format)


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("format", TEXTS)
def test_other_ways_of_saving_give_the_clean_files_rows(format, saving, load):
    assert list(load(f"a.{format}", SAVINGS[saving](TEXTS[format]))) == expected(format)


@pytest.mark.parametrize("format", ["jsonl", "json", "txt"])
def test_blocks_may_end_anywhere(format, load, monkeypatch):
    content = SAVINGS["crlf"](TEXTS[format])
    for size in range(4, 24):
        monkeypatch.setattr(raw, "BLOCK_BYTES", size)
        dataset = load(f"a.{format}", content)
        assert list(dataset) == expected(format)
        assert locate_row(dataset, 1).endswith("line 6" if format == "json" else "line 2")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        TEXTS["jsonl"],
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "[\n" + ",\n".join(map(json.dumps, ROWS)) + ",\n]",
        "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
def test_the_layout_of_json_is_found_from_its_content(name, content, load):
    assert list(load(name, content)) == ROWS


def test_an_array_of_strings_is_texts(load):
    assert list(load("a.json", '["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    "content",
    [
        'prompt;completion\n"a, b; c";1,5\nd;\n',
        'sep=;\nprompt;completion\n"a, b; c";1,5\nd;\n',
        "prompt\tcompletion\na, b; c\t1,5\nd\t\n",
        "prompt|completion\na, b; c|1,5\nd|\n",
        'prompt, completion\n"a, b; c", "1,5"\nd, \n',
        '"prompt","completion",\n"a, b; c","1,5",\n,,\nd,,\n',
    ],
)
def test_the_delimiter_is_found(content, load):
    assert load("a.csv", content).to_dict() == {"prompt": ["a, b; c", "d"], "completion": ["1,5", None]}


@pytest.mark.parametrize("names", ["prompt,completion", "Source text,Target text"])
@pytest.mark.parametrize("title", ["Our data\n\n", "Our data,\n,\n", "Our data\nMade 2024-01-02\n"])
def test_a_title_above_the_header_is_passed_over_with_a_warning(title, names, load):
    with pytest.warns(UserWarning, match="as a title"):
        dataset = load("a.csv", f"{title}{names}\na,b\nc,d\ne,f\n")
    assert dataset.to_dict() == dict(zip(names.split(","), map(list, ["ace", "bdf"]), strict=True))


def test_group_names_above_the_header_are_a_title(load):
    with pytest.warns(UserWarning, match="as a title"):
        assert load("a.csv", "Data,,Notes,\nprompt,completion,by,on\na,b,c,d\n").column_names[0] == "prompt"


def test_a_one_word_title_is_passed_over_only_when_the_header_is_beyond_doubt(load):
    with pytest.warns(UserWarning, match="as a title"):
        assert list(load("a.csv", "Export\n" + TEXTS["csv"])) == ROWS
    with pytest.raises(DataError, match=r"line 2: .* Remove any title"):
        load("a.csv", "Export\nHello,world\nBye,now\n")


@pytest.mark.parametrize("header", ["text", "body"])
def test_one_column_is_not_split_at_what_its_cells_hold(header, load):
    assert load("a.csv", f"{header}\na; b\nc; d\ne; f\n").to_dict() == {header: ["a; b", "c; d", "e; f"]}


def test_a_cell_that_is_a_usual_name_is_not_taken_for_the_header(load):
    assert len(load("a.csv", "Source text,Target text\nfrage,question\nantwort,answer\n")) == 2


def test_cells_keep_their_lines_and_length_and_rows_their_first_line(load):
    dataset = load("a.csv", f',text\r\n0,"a\r\n\nb"\r\n1,{"c" * 200_000}\r\n')
    assert dataset.to_dict() == {"column 1": ["0", "1"], "text": ["a\r\n\nb", "c" * 200_000]}
    assert locate_row(dataset, 1).endswith("a.csv line 5")


def test_tabs_without_quoting_keep_their_quotes(load):
    assert load("a.tsv", 'text\tid\n"Hi," she said\t1\n"Yo"\t2\n')["text"][:] == ['"Hi," she said', '"Yo"']


def test_a_repeated_header_is_left_out_with_a_warning(load):
    with pytest.warns(UserWarning, match="line 4 repeats the header"):
        assert list(load("a.csv", TEXTS["csv"] * 2)) == ROWS * 2


def nested(levels):
    return b'{"text": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


BAD_LINES = [
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', 3, "not valid JSON"),
    ("a.jsonl", b'{"text": "b",\n{"text": "a"}\n{"text": "c"}\n', 1, "not valid JSON"),
    ("a.jsonl", b'[1]\n{"text": "a"}\n{"text": "c"}\n', 1, "is a list"),
    ("a.jsonl", b'{"text": "a"}\nnull\n{"text": "c"}', 2, "is null"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "c"}', 2, "not UTF-8"),
    ("a.jsonl", b'{"text": "a"}\n{"\\ud800": 1}\n{"text": "c"}', 2, "lone surrogate"),
    ("a.jsonl", b'{"text": "a"}\n%b\n{"text": "c"}' % nested(101), 2, "nested more than 100"),
    ("a.jsonl", b'{"text": "a"}\n%b\n{"text": "c"}' % nested(100_000), 2, "nested more than 100"),
    ("a.json", b'[{"text": "a"},\n%b,\n{"text": "c"}]' % nested(101), 2, "nested more than 100"),
    ("a.json", b'[{"text": "a"},\n 1,\n {"text": "c"}]', 2, "is a number"),
    ("a.json", b'[{"text": "a"},\n {"text": "\xe9"},\n {"text": "c"}]', 2, "not UTF-8"),
    ("a.csv", b"text\na\nb,b\nc\n", 3, "has 2 cells, but the header has 1"),
    ("a.csv", b"text,id\na,1\nb\nc,3\n", 3, "has 1 cell, but the header has 2"),
    ("a.csv", b"text\na\n\xe9\nc\n", 3, "not UTF-8"),
    ("a.txt", b"a\n\n\xe9\nc\n", 3, "not UTF-8"),
    ("a.txt", "a\n\ud800\nc\n".encode("utf-16", "surrogatepass"), 2, "not UTF-8"),
]


@pytest.mark.parametrize(("name", "content", "line", "cause"), BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_is_named_or_skipped_and_listed(name, content, line, cause, load):
    with pytest.raises(DataError, match=f'{name} line {line}: .*{cause}.*on_bad_row="skip"'):
        load(name, content)
    with pytest.warns(UserWarning, match="skipped: 1"):
        dataset = load(name, content, on_bad_row="skip")
    assert dataset["text"][:] == ["a", "c"]
    (skipped,) = skipped_lines(dataset.shuffle(seed=0))
    assert f"{name} line {line}: " in skipped


BAD_FILES = [
    ("a.json", b'[\n{"text": "a"},\n{"text": }\n]', "line 3: the text is not valid JSON"),
    ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3: .* at the end of the file"),
    ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*more follows the array"),
    ("a.json", b"[%b]" % nested(100_000), "nested more than 100"),
    ("a.csv", b'text\na\n"b\nc\n', "line 3: the quotes do not match"),
    ("a.csv", b'text\n"a" b\n', "line 2: the quotes do not match"),
    ("a.csv", b"text,text\na,b\n", "'text' twice"),
    ("a.csv", b"abcd\0e,text\nc,d\n", "NUL character"),
    ("a.jsonl", b"".join(b'{"%d": "a"}\n' % key for key in range(1001)), "more than 1000 different keys"),
    ("a.csv", b"text\n", "no rows"),
    ("a.jsonl", b"", "no rows"),
    ("a.jsonl", b"{}\n", "no rows"),
    ("a.jsonl", b"nonsense\n", "no rows .* line 1"),
    ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.jsonl.gz", gzip.compress(content_of("jsonl"))[:-12], "cut short"),
    ("a.jsonl.zst", COMPRESSIONS[".zst"](content_of("jsonl"))[:-5], "cut short"),
    ("a.txt", "abc".encode("utf-16")[:-1], "starts as UTF-16"),
    ("a.parquet", content_of("parquet")[:-9], "not a sound Parquet"),
    ("a.arrow", content_of("arrow").replace("é".encode(), b"\xff\xff"), "not a sound Arrow"),
    ("a.csv", b"PK\x03\x04", "Excel workbook"),
    ("a.doc", b"words", "format of .* is unknown"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_file_that_cannot_be_read_on_is_an_error_even_when_skipping(name, content, message, load):
    with pytest.raises(DataError, match=message):
        load(name, content, on_bad_row="skip")


def test_nesting_up_to_the_limit_loads(load):
    assert load("a.jsonl", nested(100))[0] == json.loads(nested(100))


@pytest.mark.parametrize("repeats", [1100, 100_000])
@pytest.mark.parametrize(
    ("name", "start", "unit", "end"),
    [
        ("a.jsonl", '\n{"text": "', "a", '"}\n'),
        ("a.json", '[\n{"text": "', "a", '"}]'),
        ("a.txt", "a\n", "a", ""),
        ("a.csv", 'text\n"', "a", '"\n'),
    ],
)
def test_a_row_beyond_the_size_limit_is_refused(name, start, unit, end, repeats, load, monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_BYTES", 256)
    monkeypatch.setattr(raw, "ROW_BYTES_LIMIT", 1024)
    with pytest.raises(DataError, match="line 2: the row is larger than the limit"):
        load(name, start + unit * repeats + end)


def test_the_limit_is_named_wherever_a_large_row_ends_in_an_array(load, monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_BYTES", 256)
    monkeypatch.setattr(raw, "ROW_BYTES_LIMIT", 1024)
    for repeats in range(1024, 2300, 50):
        with pytest.raises(DataError, match=r"^\S+ line 2: the row is larger than the limit"):
            load("a.json", '[\n{"text": "' + "a" * repeats + '"}]')


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", [*TEXTS, "parquet"])
def test_damaged_files_load_or_raise_a_data_error(format, load):
    rng, refused = random.Random(0), 0
    for _ in range(80):
        content = bytearray(content_of(format))
        place = rng.randrange(len(content))
        content[place : place + rng.choice([0, 1, 1, 40])] = rng.choice([b"", b'"', b"\n", b"\0", b"\xff", b",", b"["])
        try:
            assert isinstance(load(f"a.{format}", bytes(content)), Dataset)
        except DataError:
            refused += 1
    assert refused
