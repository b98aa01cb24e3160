"""The features: for each, its rows, their file, the settings, and what is done with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks.cross import dialects, formats, rows
from benchmarks.cross.rows import Row

Work = Literal["prepare", "write a folder", "read a folder", "write messages", "resume"]
INTERFACES = ("function", "trainer", "command")
BASELINE = "chat"


@dataclass(frozen=True, kw_only=True)
class Feature:
    shape: rows.Shape
    settings: dict[str, Any] = field(default_factory=dict)
    kind: str = "sft"
    model: str = "chat"
    dialect: Callable[[Row], Row] = dict
    writer: formats.Writer = formats.json_lines
    work: Work = "prepare"
    is_streamed: bool = False
    trl_reads_it: bool = False

    @property
    def interfaces(self) -> Sequence[str]:
        if self.work == "resume":
            return ("trainer", "command")
        return ("function", "command") if self.work.startswith("write") else INTERFACES

    def write(self, paragraphs: Sequence[str], megabytes: float, folder: Path) -> formats.Data:
        """The size is counted before the dialect and the file's format, so those all hold the same rows."""
        chosen = rows.first_megabytes(self.shape(rows.Text(paragraphs)), megabytes)
        return self.writer(list(map(self.dialect, chosen)), folder)


def _with(feature: Feature, **settings: Any) -> Feature:
    return replace(feature, settings=feature.settings | settings, trl_reads_it=False)


_CUT = {"max_length": 2048}
_PACKED = _CUT | {"packing": True}
_ANSWERS = _PACKED | {"assistant_only_loss": True}
_TEXT = Feature(shape=rows.texts, settings=_PACKED, trl_reads_it=True)
_CHAT = Feature(shape=rows.chats, settings=_ANSWERS, trl_reads_it=True)
_OUR_CHAT = replace(_CHAT, trl_reads_it=False)
_PAIRS = Feature(shape=rows.pairs, settings=_CUT, kind="dpo", trl_reads_it=True)
_PLAIN = Feature(shape=rows.plain_completions, settings=_CUT, trl_reads_it=True)
_MLM = Feature(shape=rows.texts, settings={"max_length": 512, "packing": True}, kind="mlm", model="encoder")
_AGENT = Feature(shape=rows.sessions, settings=_ANSWERS | {"max_length": 8192}, model="agent", dialect=dialects.trl)
_WHOLE_SESSIONS = _with(_AGENT, split_turns=False)
_MIXTURE = Feature(shape=rows.chats_with_copies, settings=_PACKED, writer=formats.mixture)
_IMAGES = Feature(shape=rows.with_images(rows.chats), settings=_PACKED, model="vision", writer=formats.with_image_files)

_KINDS = {
    BASELINE: _CHAT,
    "text": _TEXT,
    "prompt-completion": replace(_PLAIN, shape=rows.completions),
    "alpaca": Feature(shape=rows.alpaca, settings=_CUT),
    "tokenized": replace(_TEXT, shape=rows.tokenized),
    "dpo": _PAIRS,
    "kto": replace(_PAIRS, shape=rows.labelled, kind="kto"),
    "reward": replace(_PAIRS, kind="reward"),
    **{kind: Feature(shape=rows.prompts, kind=kind) for kind in ("grpo", "rloo", "distill")},
    "mlm": _MLM,
    "draft": Feature(shape=rows.chats, settings=_PACKED | {"chat_template": "qwen"}, kind="draft", model="target"),
}
_DIALECTS = {
    "dialect-trl": replace(_WHOLE_SESSIONS, trl_reads_it=True),
    **{
        f"dialect-{each.__name__.replace('_', '-')}": replace(_WHOLE_SESSIONS, dialect=each)
        for each in dialects.FOREIGN
    },
    "dialect-atif-files": replace(_WHOLE_SESSIONS, dialect=dialects.atif, writer=formats.file_for_each_row),
    "dialect-message-rows": replace(_OUR_CHAT, writer=formats.message_for_each_row),
}
_FORMATS = {
    "file-json-array": replace(_CHAT, writer=formats.json_array),
    "file-json-object": replace(_OUR_CHAT, writer=formats.json_object),
    "file-for-each-row": replace(_OUR_CHAT, writer=formats.file_for_each_row),
    "file-utf16": replace(_OUR_CHAT, writer=partial(formats.json_lines, encoding="utf-16")),
    "file-csv": replace(_PLAIN, writer=partial(formats.delimited, suffix="csv")),
    "file-tsv": replace(_OUR_CHAT, writer=partial(formats.delimited, suffix="tsv")),
    "file-txt": replace(_TEXT, writer=formats.text_lines),
    "file-parquet": replace(_CHAT, writer=formats.parquet),
    "file-arrow": replace(_CHAT, writer=formats.arrow),
    "file-saved-dataset": replace(_OUR_CHAT, writer=formats.saved_dataset),
    **{f"file-{end}": replace(_CHAT, writer=partial(formats.compressed, suffix=end)) for end in formats.COMPRESSIONS},
}
_OTHERS = {
    "mixture-exact": _with(_MIXTURE, dedup="exact"),
    "mixture-near": _with(_MIXTURE, dedup="near", test_split_size=0.05, decontaminate=[formats.TEST_QUESTIONS]),
    "stream-chat": replace(_CHAT, is_streamed=True),
    "stream-mixture": replace(_MIXTURE, is_streamed=True),
    "stream-mlm": replace(_with(_MLM, dataset_type="iterable_mlm", dataset_kwargs={"epochs": 1}), is_streamed=True),
    "images-sft": _with(_IMAGES, assistant_only_loss=True),
    "images-dpo": replace(_IMAGES, shape=rows.with_images(rows.pairs), settings=_CUT, kind="dpo"),
    "split-turns": _with(_AGENT, split_turns=True, tree_rows=False),
    "trees": _with(_AGENT, split_turns=True, tree_rows=True),
    "weights": _with(replace(_CHAT, shape=rows.weighted_chats), dataset_columns={"weight": "quality"}),
    "folder-write": replace(_OUR_CHAT, work="write a folder"),
    "folder-read": replace(_OUR_CHAT, work="read a folder"),
    "messages-chat": replace(_OUR_CHAT, work="write messages"),
    "messages-agent": replace(_WHOLE_SESSIONS, work="write messages"),
    "resume-stored": replace(_OUR_CHAT, work="resume"),
    "resume-stream": replace(_OUR_CHAT, work="resume", is_streamed=True),
}
FEATURES = _KINDS | _DIALECTS | _FORMATS | _OTHERS
