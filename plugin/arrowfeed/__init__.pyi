# What `__init__.py` loads on first use, for editors and type checkers.
from arrowfeed.core.errors import DataError as DataError
from arrowfeed.core.parallel import fork_safe as fork_safe
from arrowfeed.engine.load import load_data as load_data
from arrowfeed.hosts.specforge import build_eagle3_dataset as build_eagle3_dataset
from arrowfeed.route.public import prepare_dataset as prepare_dataset
from arrowfeed.tasks.packing import pack_dataset as pack_dataset
from arrowfeed.tasks.packing import truncate_dataset as truncate_dataset
from arrowfeed.tokens.encoder import encode as encode
from arrowfeed.trainers.draft import DraftTrainer as DraftTrainer
from arrowfeed.trainers.mlm.trainer import MLMTrainer as MLMTrainer
from arrowfeed.trainers.trl.configs import DistillationConfig as DistillationConfig
from arrowfeed.trainers.trl.configs import DPOConfig as DPOConfig
from arrowfeed.trainers.trl.configs import GRPOConfig as GRPOConfig
from arrowfeed.trainers.trl.configs import KTOConfig as KTOConfig
from arrowfeed.trainers.trl.configs import RewardConfig as RewardConfig
from arrowfeed.trainers.trl.configs import RLOOConfig as RLOOConfig
from arrowfeed.trainers.trl.configs import SFTConfig as SFTConfig
from arrowfeed.trainers.trl.generating import DistillationTrainer as DistillationTrainer
from arrowfeed.trainers.trl.generating import GRPOTrainer as GRPOTrainer
from arrowfeed.trainers.trl.generating import RLOOTrainer as RLOOTrainer
from arrowfeed.trainers.trl.switch import disable as disable
from arrowfeed.trainers.trl.switch import enable as enable
from arrowfeed.trainers.trl.trainers import DPOTrainer as DPOTrainer
from arrowfeed.trainers.trl.trainers import FastPrepareMixin as FastPrepareMixin
from arrowfeed.trainers.trl.trainers import KTOTrainer as KTOTrainer
from arrowfeed.trainers.trl.trainers import RewardTrainer as RewardTrainer
from arrowfeed.trainers.trl.trainers import SFTTrainer as SFTTrainer
from arrowfeed.training.eagle3.config import DraftConfig as DraftConfig
from arrowfeed.training.eagle3.trial import try_draft as try_draft
from arrowfeed.training.mlm.config import MLMConfig as MLMConfig
from arrowfeed.training.mlm.config import register_mlm_dataset as register_mlm_dataset
from arrowfeed.training.mlm.dataset import StreamingMLMDataset as StreamingMLMDataset
from arrowfeed.training.mlm.stream import IterableMLMDataset as IterableMLMDataset
from arrowfeed.vocab.tokenizer import TrainedTokenizer as TrainedTokenizer
from arrowfeed.vocab.train import train_tokenizer as train_tokenizer

__version__: str
