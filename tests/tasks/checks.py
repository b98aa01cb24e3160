"""Rows from a file through `prepare_dataset`, with what it said and what it will train."""

import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import arrowfeed
from tests.chat.reference import shipped
from tests.schema.forms import write_jsonl
from tests.support import small_tokenizer

_FILES = tempfile.TemporaryDirectory()


def say(role, content, **others):
    return {"role": role, "content": content, **others}


def call(name="tide", **arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def tokenizer_for(name):
    """Its vocabulary has the template's markers, as the model's own would."""
    tokenizer = small_tokenizer()
    tokenizer.chat_template = template = shipped(name)
    markers = re.findall(r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|</?(?:think|tool_\w+)>|\[/?[A-Z_]{4,}\]", template)
    tokenizer.add_tokens(sorted(set(markers) - set(tokenizer.get_added_vocab())))
    return tokenizer


@dataclass
class Outcome:
    rows: list
    report: object
    warnings: list
    tokenizer: object

    def text(self, row=0, column="input_ids"):
        return self.tokenizer.decode([token for token in self.rows[row][column] if token != -100])

    def trained(self, row=0):
        return self.text(row, "labels")

    def count(self, token, row=0, column="input_ids"):
        return self.rows[row][column].count(self.tokenizer.convert_tokens_to_ids(token))

    def warned(self, *words):
        return any(all(word in text for word in words) for text in self.warnings)


def prepared(data, tokenizer, kind="sft", **settings):
    """A list of rows goes through a file. Fails unless the fast path ran."""
    tokenizer = tokenizer_for(tokenizer) if isinstance(tokenizer, str) else tokenizer
    if isinstance(data, list):
        data = str(write_jsonl(Path(tempfile.mkdtemp(dir=_FILES.name), "rows.jsonl"), data))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = arrowfeed.prepare_dataset(data, tokenizer, kind, print_report=False, **{"max_length": None} | settings)
        rows = list(made.dataset)
    assert made.report.path == "fast", made.report
    return Outcome(rows, made.report, [str(each.message) for each in caught if each.category is UserWarning], tokenizer)
