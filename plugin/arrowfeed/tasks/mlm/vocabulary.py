"""What building and masking rows need to know about a Hugging Face or SentencePiece tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from arrowfeed.core.errors import printable

# SentencePiece has no notion of these roles, so models carry them as extra pieces under customary names.
_PIECE_NAMES = {
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("[PAD]", "<pad>"),
}


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """The tokens put around a row's content."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.before) + len(self.after)


@dataclass(frozen=True, kw_only=True)
class EncoderVocabulary:
    backend: str
    special: np.ndarray
    """By id: never chosen, and never inserted as a random token. Ids that no token has count as special."""
    pad_id: int
    mask_id: int | None
    text_wrapper: Wrapper
    joined_wrapper: Wrapper


def open_tokenizer(tokenizer: Any) -> Any:
    """A Hugging Face tokenizer or a SentencePieceProcessor, from any of the ways to name one."""
    if hasattr(tokenizer, "all_special_ids") or is_sentencepiece(tokenizer):
        return tokenizer
    path = tokenizer if isinstance(tokenizer, str | os.PathLike) else getattr(tokenizer, "model_path", None)
    if path is None or not Path(path).is_file():
        raise ValueError(
            f"tokenizer={tokenizer!r} is not a Hugging Face tokenizer, a SentencePieceProcessor or the path of a "
            "SentencePiece .model file. For a Hub name or a folder, pass AutoTokenizer.from_pretrained(name)."
        )
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError as error:
        raise ImportError("A .model tokenizer needs `pip install arrowfeed[sentencepiece]`.") from error
    try:
        return SentencePieceProcessor(model_file=str(path))
    except RuntimeError as error:
        raise ValueError(printable(f"{path} is not a SentencePiece model: {error}")) from error


def is_sentencepiece(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "serialized_model_proto")


def read_vocabulary(tokenizer: Any) -> EncoderVocabulary:
    return _from_sentencepiece(tokenizer) if is_sentencepiece(tokenizer) else _from_hugging_face(tokenizer)


def _from_hugging_face(tokenizer: Any) -> EncoderVocabulary:
    ids = np.fromiter(tokenizer.get_vocab().values(), np.int64)
    special = np.ones(ids.max() + 1, bool)
    special[ids] = False
    special[tokenizer.all_special_ids] = True
    special[[index for index, token in tokenizer.added_tokens_decoder.items() if token.special]] = True
    return EncoderVocabulary(
        backend="hf",
        special=special,
        pad_id=_first(tokenizer.pad_token_id, tokenizer.eos_token_id, 0)[0],
        mask_id=tokenizer.mask_token_id,
        text_wrapper=_added_by(tokenizer),
        joined_wrapper=Wrapper(
            before=_first(tokenizer.cls_token_id, tokenizer.bos_token_id),
            after=_first(tokenizer.sep_token_id, tokenizer.eos_token_id),
        ),
    )


def _added_by(tokenizer: Any) -> Wrapper:
    """What the tokenizer itself puts around a text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    content = [place for place, added in enumerate(probe["special_tokens_mask"]) if not added]
    ids = probe["input_ids"]
    return Wrapper(before=tuple(ids[: content[0]]), after=tuple(ids[content[-1] + 1 :]))


def _from_sentencepiece(processor: Any) -> EncoderVocabulary:
    ids = list(range(processor.get_piece_size()))
    special = np.any([processor.is_control(ids), processor.is_unknown(ids), processor.is_unused(ids)], axis=0)
    named = {
        role: [index for index in processor.piece_to_id(list(names)) if index != processor.unk_id()]
        for role, names in _PIECE_NAMES.items()
    }
    special[[index for found in named.values() for index in found]] = True
    wrapper = Wrapper(before=_first(*named["cls"], processor.bos_id()), after=_first(*named["sep"], processor.eos_id()))
    return EncoderVocabulary(
        backend="spm",
        special=special,
        pad_id=_first(processor.pad_id(), *named["pad"], processor.eos_id(), 0)[0],
        mask_id=next(iter(named["mask"]), None),
        text_wrapper=wrapper,
        joined_wrapper=wrapper,
    )


def _first(*ids: int | None) -> tuple[int, ...]:
    """The first id that exists, if one does. SentencePiece gives -1 for one that does not."""
    return tuple(index for index in ids if index is not None and index >= 0)[:1]
