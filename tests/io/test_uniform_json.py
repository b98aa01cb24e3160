"""Arrow reads a block of JSON Lines only where it gives what Python does."""

import json
from pathlib import Path

import pytest

from arrowfeed.core.tables import rows_from_table
from arrowfeed.io import json_files
from arrowfeed.io.raw import BadLines

USUAL = (
    '{"id": 1, "ok": true, "day": "2024-01-01", "messages": [{"role": "user", "content": "é \\"role\\": \\n", "n": 2}]}'
)
SAME_LAYOUT = [
    USUAL.replace(", ", ",").replace(": ", ":"),
    USUAL + "\r",
    USUAL.replace("é", "\\u00e9\\ud83d\\ude00\\u0000\\/\u2028\x7f"),
    USUAL.replace(": 1,", f": {-(2**63)},").replace(": 2}", ": -0}"),
    USUAL[: USUAL.index("[")] + "[]}",
    USUAL.replace('"id": 1, "ok": true', '"ok": true, "id": 1'),
]
OTHERS = [
    *(
        USUAL.replace(": 1,", f": {number},")
        for number in ("1.0", "1e2", 2**63, '"1"', "null", "NaN", "true", "01", "[1]")
    ),
    *(
        USUAL.replace("é", text)
        for text in ("\\ud800", "\\udc00", "\\ud800a", "\t", "\\x", "\udce9", "\udced\udca0\udc80")
    ),
    *(USUAL.replace('"2024-01-01"', value) for value in ("2024", "1.5", "false", "{}")),
    *(USUAL.replace("true", value) for value in ("1", '"true"')),
    USUAL.replace('"role": "user", ', "").replace('"n": 2', '"n": 2, "role": "user"'),
    USUAL.replace('"n": 2', '"n": 2, "role": "other"'),
    USUAL.replace('"n": 2', '"n": 2, "name": null'),
    USUAL.replace(', "n": 2', ""),
    USUAL.replace('"role": "user", ', "").replace('"n": 2', '"n": 2, "\\u0072ole" : "user"'),
    USUAL.replace("[{", "[null, {"),
    USUAL.replace('"id": 1, ', ""),
    USUAL + USUAL,
    USUAL + USUAL + "\n" + USUAL.replace(', "ok"', ',\n"ok"'),
    USUAL + USUAL + "\n",
    USUAL.replace(', "ok"', ',\r"ok"'),
    USUAL + "\0}",
    USUAL + ",",
    USUAL + " // }",
    USUAL[:-1] + ",}",
    "\ufeff" + USUAL,
    "{}",
]


def read(line, last):
    data = "\n".join([*[USUAL] * 9, line, *[USUAL] * (not last)]).encode(errors="surrogateescape")
    batches = list(json_files.read_json_lines(Path("a.jsonl"), iter([data + b"\n"]), bad := BadLines("skip")))
    return [(json.dumps(rows_from_table(batch.table)), list(batch.places)) for batch in batches], bad.skipped


@pytest.mark.parametrize("line", SAME_LAYOUT + OTHERS)
@pytest.mark.parametrize("last", [False, True])
def test_a_block_gives_the_values_key_order_and_errors_that_python_gives(monkeypatch, line, last):
    tables, real = [], json_files.read_uniform
    monkeypatch.setattr(json_files, "read_uniform", lambda *args: tables.append(real(*args)) or tables[-1])
    quick = read(line, last)
    monkeypatch.setattr(json_files, "read_uniform", lambda *args: None)
    assert quick == read(line, last)
    assert [table is not None for table in tables] == [line in SAME_LAYOUT]
