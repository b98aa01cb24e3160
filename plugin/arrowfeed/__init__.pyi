# What `__init__.py` loads on first use, for editors and type checkers.
from arrowfeed.base.errors import DataError as DataError
from arrowfeed.base.forking import fork_safe as fork_safe
from arrowfeed.draft.dataset import build_eagle3_dataset as build_eagle3_dataset
from arrowfeed.mlm.dataset import StreamingMLMDataset as StreamingMLMDataset
from arrowfeed.mlm.stream import IterableMLMDataset as IterableMLMDataset
from arrowfeed.prepare.datasets import pack_dataset as pack_dataset
from arrowfeed.prepare.datasets import truncate_dataset as truncate_dataset
from arrowfeed.sources.load import load_data as load_data
from arrowfeed.tokens.encoder import encode as encode
from arrowfeed.trainers.draft import DraftTrainer as DraftTrainer
from arrowfeed.trainers.draft_config import DraftConfig as DraftConfig
from arrowfeed.trainers.mixin import FastPrepareMixin as FastPrepareMixin
from arrowfeed.trainers.mlm import MLMTrainer as MLMTrainer
from arrowfeed.trainers.mlm_config import MLMConfig as MLMConfig
from arrowfeed.trainers.mlm_datasets import register_mlm_dataset as register_mlm_dataset
from arrowfeed.trainers.preference import DPOConfig as DPOConfig
from arrowfeed.trainers.preference import DPOTrainer as DPOTrainer
from arrowfeed.trainers.preference import KTOConfig as KTOConfig
from arrowfeed.trainers.preference import KTOTrainer as KTOTrainer
from arrowfeed.trainers.preference import RewardConfig as RewardConfig
from arrowfeed.trainers.preference import RewardTrainer as RewardTrainer
from arrowfeed.trainers.sft import SFTConfig as SFTConfig
from arrowfeed.trainers.sft import SFTTrainer as SFTTrainer
from arrowfeed.trainers.switch import disable as disable
from arrowfeed.trainers.switch import enable as enable
from arrowfeed.vocab.tokenizer import TrainedTokenizer as TrainedTokenizer
from arrowfeed.vocab.train import train_tokenizer as train_tokenizer

__version__: str
