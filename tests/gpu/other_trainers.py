"""The trainers for images, masked language models and drafts. TRL has only the first, so the others meet themselves."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from PIL import Image

import arrowfeed
from arrowfeed.training.eagle3.model import Eagle3Draft
from arrowfeed.training.eagle3.target import Target
from arrowfeed.training.mlm.isolation import Isolation
from benchmarks.made_up import Lengths, made_up_rows
from benchmarks.random_models import QWEN3_06B
from benchmarks.sides import QUIET, Workload
from tests.gpu.bench import Bench
from tests.gpu.comparisons import FROZEN, Gradient, SummedGradient, compare_gradients, distance
from tests.gpu.other_models import ImageModel, encoder, encoder_tokenizer

_DOCUMENTS = Lengths(prompt=(16, 128), answer=(32, 320))
# With no second implementation to measure rounding by, a whole trainer gets a wide bound, and its kernels a close one.
_WHOLE_TRAINER, _ONE_WEIGHT = 0.15, 0.05


def images(bench: Bench) -> str:
    model, random = ImageModel(bench.is_tiny), np.random.default_rng(0)
    rows = made_up_rows("chat", bench.tokenizer, bench.shortened(_DOCUMENTS), 4)
    for row in rows:
        row["images"] = [Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8))]
    workload = Workload(
        kind="SFT",
        model=model,
        tokenizer=model.processor(),
        rows=rows,
        steps=1,
        device=bench.device,
        dtype=torch.bfloat16,
        settings={"per_device_train_batch_size": len(rows), "max_length": None} | FROZEN,
    )
    return compare_gradients(workload, None)


def mlm(bench: Bench) -> str:
    tokenizer = encoder_tokenizer()
    rows = Dataset.from_list(made_up_rows("text", bench.tokenizer, bench.shortened(_DOCUMENTS), 16))

    def build(folder: str, **settings: Any) -> Any:
        args = arrowfeed.MLMConfig(folder, packing=True, max_length=64 if bench.is_tiny else 512, **settings)
        model = encoder(tokenizer, is_tiny=bench.is_tiny)
        return arrowfeed.MLMTrainer(model, args, train_dataset=rows, processing_class=tokenizer)

    return _against_float32(build, bench)


def draft(bench: Bench) -> str:
    target = draft_target(bench)
    rows = Dataset.from_list(made_up_rows("chat", bench.tokenizer, bench.shortened(_DOCUMENTS), 8))

    def build(folder: str, **settings: Any) -> Any:
        # With every token in the draft, rounding cannot change which positions count.
        args = arrowfeed.DraftConfig(folder, draft_vocab_size=target.sizes["vocab_size"], ttt_length=3, **settings)
        model = target.build(bench.device, torch.float32)
        return arrowfeed.DraftTrainer(model, args, rows, processing_class=bench.tokenizer)

    return _against_float32(build, bench)


def draft_target(bench: Bench, model: Any = QWEN3_06B) -> Any:
    """A draft reads three of its target's layers, so a tiny one needs more than usual."""
    return model.tiny().resized(num_hidden_layers=8) if bench.is_tiny else model


def _against_float32(build: Callable[..., Any], bench: Bench) -> str:
    def gradient(bf16: bool) -> Gradient:
        summed = SummedGradient()
        with tempfile.TemporaryDirectory() as folder:
            trainer = build(folder, bf16=bf16, max_steps=1, use_cpu=bench.is_tiny, **QUIET, **FROZEN)
            trainer.add_callback(summed)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        report = trainer.prepare_reports["train"]
        assert report.path == "fast", f"the data took the slow path, because {report.reason}"
        return summed.total

    error = distance(gradient(bf16=True), gradient(bf16=False))
    assert 0 < error < _WHOLE_TRAINER, f"off by {error:.2%}"
    return f"off by {error:.2%}"


@torch.no_grad()
def encoders_isolate_documents(bench: Bench) -> str:
    """A document's logits stay the same to the last bit when the other documents of its row change."""
    tokenizer, families = encoder_tokenizer(), ["bert", "roberta", "xlm-roberta", "modernbert", "electra", "camembert"]
    documents = torch.tensor([[1] * 80 + [2] * 120 + [0] * 56], device=bench.device)
    ids = torch.randint(6, 256, documents.shape, generator=torch.Generator().manual_seed(0)).to(bench.device)
    for family in families:
        with torch.device(bench.device):
            model = encoder(tokenizer, is_tiny=bench.is_tiny, family=family).eval()
        for weights in (torch.float32, torch.bfloat16):
            inputs = Isolation.for_model(model.to(weights), documents.shape[1]).inputs(documents, weights)
            with torch.autocast(bench.device, torch.bfloat16):
                first, second = (model(row, **inputs).logits for row in (ids, ids.where(documents == 2, 5)))
            assert first.isfinite().all() and not torch.equal(first, second), (family, weights)
            assert torch.equal(first[documents == 2], second[documents == 2]), (family, weights)
    return f"{len(families)} families, with weights in float32 and bf16"


def draft_attention(bench: Bench) -> str:
    """Each head size takes another kernel. In bf16 on the device, each weight gets the CPU's float32 gradient."""
    lengths, random = [170, 1, 2, 300, 5], torch.Generator().manual_seed(0)
    ids = torch.randint(3, 200, (1, sum(lengths)), generator=random)
    trained = torch.rand(ids.shape, generator=random) < 0.7
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def gradient(model: Any, draft: Any, device: str, bf16: bool) -> tuple[float, Gradient]:
        target = Target(model.to(device))
        assert target.isolates_documents
        lesson = target.outputs_for(ids.to(device), positions.to(device), trained.to(device))
        draft.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            loss, _ = draft.to(device)(lesson, [1.0, 0.8, 0.64, 0.512])
        loss.backward()
        return loss.item(), {name: weight.grad.cpu() for name, weight in draft.named_parameters()}

    worst = 0.0
    for head_size in (64, 128, 256):
        sizes = {"num_hidden_layers": 8, "vocab_size": 200, "head_dim": head_size, "initializer_range": 0.05}
        model = QWEN3_06B.tiny().resized(**sizes).build("cpu", torch.float32)
        draft = Eagle3Draft.for_target(Target(model), np.arange(200))
        exact_loss, exact = gradient(model, draft, "cpu", bf16=False)
        loss, found = gradient(model, draft, bench.device, bf16=True)
        assert abs(loss / exact_loss - 1) < 0.01, f"head size {head_size}: the loss is {loss}, not {exact_loss}"
        for name in exact:
            error = distance({name: found[name]}, {name: exact[name]})
            assert error < _ONE_WEIGHT, f"head size {head_size}: {name} is off by {error:.2%}"
            worst = max(worst, error)
    return f"the worst weight is off by {worst:.2%}"
