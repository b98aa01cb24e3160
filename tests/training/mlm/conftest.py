import datasets
import pytest

from tests.training.mlm.tiny import wordpiece


@pytest.fixture(scope="session")
def tokenizer():
    return wordpiece()


@pytest.fixture(autouse=True)
def no_download_counts(monkeypatch):
    """`load_dataset` would otherwise report each use to Hugging Face."""
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
