import gc
import os
from collections import Counter

import pytest

os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Test processes run side by side, where torch's spinning threads only slow each other down.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases that are marked as slow")
    parser.addoption("--cluster", action="store_true", help="also run the faults and every kind of data on Ray and S3")


def pytest_collection_modifyitems(config, items):
    seen, kept, left_out = Counter(), [], []
    for item in items:
        if item.get_closest_marker("cluster") and not config.getoption("--cluster"):
            left_out.append(item)
            continue
        mark, test = item.get_closest_marker("slow"), item.nodeid.partition("[")[0]
        is_sampled = mark and "every" in mark.kwargs and seen[test] % mark.kwargs["every"] == 0
        (kept if config.getoption("--slow") or not mark or is_sampled else left_out).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_runtest_setup():
    """Each `train()` collects garbage, which takes half a second if it has to look at all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Every test starts with an empty cache of its own."""
    folder = tmp_path / "arrowfeed-cache"
    monkeypatch.setenv("ARROWFEED_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def smollm():
    """Shared between tests: one that changes the tokenizer takes `fresh_tokenizer()` instead."""
    from tests.support import fresh_tokenizer

    return fresh_tokenizer()


@pytest.fixture(scope="session")
def small():
    """Shared between tests, like `smollm`."""
    from tests.support import small_tokenizer

    return small_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, small):
    """A tiny random Llama with its tokenizer, for whatever takes a model's name."""
    from tests.support import tiny_llama

    folder = tmp_path_factory.mktemp("model")
    tiny_llama(small, num_hidden_layers=8).save_pretrained(folder)  # A draft reads three of its layers.
    small.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def image_model_folder(tmp_path_factory):
    from tests.images import model_of, processor_of

    folder, processor = tmp_path_factory.mktemp("image-model"), processor_of("smolvlm")
    model_of("smolvlm", processor).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def in_a_checkout(tmp_path, monkeypatch, model_folder, image_model_folder):
    """A temporary folder with the examples and recipes, in which the names of the real models lead to tiny ones."""
    from tests.support import ROOT, SMOLLM, SMOLVLM

    (tmp_path / SMOLLM).parent.mkdir()
    (tmp_path / SMOLLM).symlink_to(model_folder)
    (tmp_path / SMOLVLM).symlink_to(image_model_folder)
    for name in ("examples", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
