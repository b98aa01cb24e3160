"""Whether a model can train on packed images, found before the data is prepared.

The probe runs a document with an image three times: alone, packed behind another, and joined to that other with
nothing to part them. Packed, its logits must be those that it has alone. That fails if documents see each other, and
also if an image loses its positions.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from arrowfeed.core.compat import has_compiled_part
from arrowfeed.core.errors import warn
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.images.expansion import BLANK_SIZE, Expander, UnknownProcessor
from arrowfeed.images.files import pillow, reference_to_object
from arrowfeed.images.pixels import image_inputs
from arrowfeed.route.request import Request
from arrowfeed.trainers.compat import compiles, will_be_sharded
from arrowfeed.trainers.trl.saved_adapter import loaded_model
from arrowfeed.training.collators import trl_collator
from arrowfeed.training.images import ImageCollator

_TEXT = "A probe reads these few words, and then one picture."
# Of the change that joining makes. Half precision rounds otherwise in a longer row.
_SHARE_IN_FLOAT32, _SHARE_IN_HALF = 0.02, 0.2


UNPACKED = {"packing": False, "eval_packing": False, "padding_free": False}


def can_pack_images(call: dict[str, Any], request: Request, processor: Any) -> bool:
    """Return False, with a warning, if the model cannot. It is loaded into `call`, the constructor's arguments."""
    args = call["args"]
    if will_be_sharded(args):  # It cannot run yet. `refuse_leaky_packing` waits until it can.
        return True
    if getattr(call.get("peft_config"), "is_prompt_learning", False):
        return _cannot_pack(request, "Adapters with virtual tokens let packed documents see each other")
    if isinstance(call["model"], str):
        call["model"] = loaded_model(call["model"], call)
    model = call["model"]
    put_on_its_device(model, args)
    unpadded = copy.copy(args)
    unpadded.pad_to_multiple_of, unpadded.padding_free = None, False
    try:
        collator = ImageCollator(trl_collator("sft", processor.tokenizer, unpadded), Expander(processor), model.config)
        collator.expander.layout  # noqa: B018
    except UnknownProcessor:  # The preparation says so.
        return True
    with evaluating(model, args), torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
        problems = gather_object([packing_problem(model, collator, args)])
    problem = next(filter(None, problems), None)
    return _cannot_pack(request, f"{model.config.model_type} models {problem}") if problem else True


def _cannot_pack(request: Request, problem: str) -> bool:
    sources = request.train.sources if request.train else ()
    if any("seq_lengths" in (getattr(source.dataset, "column_names", None) or ()) for source in sources):
        raise ValueError(f"{problem}, and the data is packed already. Prepare it again with packing=False.")
    warn(f"{problem}, so this run trains unpacked.")
    return False


def packing_problem(model: Any, collator: ImageCollator, args: Any) -> str | None:
    """Call it without gradients and dropout."""
    first, second = (_document(collator.expander, seed) for seed in (0, 1))
    both = {name: first[name] + second[name] for name in first}
    lengths = [len(each["input_ids"]) for each in (first, second)]
    total = sum(lengths)

    def logits(batch: dict[str, Any], end: int = total) -> torch.Tensor:
        inputs = {name: value.to(args.device) if torch.is_tensor(value) else value for name, value in batch.items()}
        inputs.pop("labels", None)
        return model(**inputs | {"use_cache": False}).logits[0, end - lengths[1] : end].float()

    def unpacked(row: dict[str, Any]) -> dict[str, Any]:
        ids = torch.tensor([row["input_ids"]])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | image_inputs(
            collator.expander, [row[IMAGE_REFS]], ids
        )

    try:
        expected = logits(unpacked(second), end=lengths[1])
        scale = (logits(unpacked(both)) - expected).abs().mean()
        change = (logits(collator([both | {"seq_lengths": lengths}])) - expected).abs().mean()
    except Exception as error:
        return f"cannot run packed images here ({type(error).__name__}: {error})"
    is_exact = next(model.parameters()).dtype == torch.float32 and not (args.bf16 or args.fp16)
    if change <= scale * (_SHARE_IN_FLOAT32 if is_exact else _SHARE_IN_HALF):
        return None
    return "give other results for a document with an image when it is packed"


def put_on_its_device(model: Any, args: Any) -> None:
    """Move the model as the trainer is about to, so that it can be probed before there is one."""
    if model.device.type == "cpu" and not getattr(model, "hf_device_map", None):
        model.to(args.device)


@contextmanager
def in_mode(model: Any, *, training: bool) -> Iterator[None]:
    """Every module's own mode is put back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        yield
    finally:
        model.train(modes[model])  # transformers also chooses its kernels in this call.
        for module, was_training in modes.items():
            module.training = was_training


@contextmanager
def evaluating(model: Any, args: Any) -> Iterator[None]:
    """Every mode and random state is put back."""
    device = args.device
    with (
        in_mode(model, training=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager") if compiles(args) or has_compiled_part(model) else nullcontext(),
    ):
        yield


def _document(expander: Expander, seed: int) -> dict[str, list[Any]]:
    width, height = BLANK_SIZE
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    words = expander.processor.tokenizer(_TEXT, add_special_tokens=False)["input_ids"]
    ids = [*words * 2 * seed, *expander.blank_ids, *words]  # The two images start at different positions.
    return {"input_ids": ids, IMAGE_REFS: [reference_to_object(pillow().Image.fromarray(noise))]}
