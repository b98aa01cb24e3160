"""TRL's configs with arrowfeed's settings. They are apart from the trainers, which take far longer to import."""

from dataclasses import dataclass

import trl

from arrowfeed.settings.options import SFTOptions, TRLOptions, without_split_flag
from arrowfeed.settings.written import RemembersWritten


@without_split_flag
@dataclass
class SFTConfig(SFTOptions, RemembersWritten, trl.SFTConfig):
    """`trl.SFTConfig` with the settings of docs/sft.md."""


@without_split_flag
@dataclass
class DPOConfig(TRLOptions, RemembersWritten, trl.DPOConfig):
    """`trl.DPOConfig` with arrowfeed's settings."""


@without_split_flag
@dataclass
class KTOConfig(TRLOptions, RemembersWritten, trl.KTOConfig):
    """`trl.KTOConfig` with arrowfeed's settings."""


@without_split_flag
@dataclass
class RewardConfig(TRLOptions, RemembersWritten, trl.RewardConfig):
    """`trl.RewardConfig` with arrowfeed's settings."""


@without_split_flag
@dataclass
class GRPOConfig(TRLOptions, RemembersWritten, trl.GRPOConfig):
    """`trl.GRPOConfig` with arrowfeed's settings."""


@without_split_flag
@dataclass
class RLOOConfig(TRLOptions, RemembersWritten, trl.RLOOConfig):
    """`trl.RLOOConfig` with arrowfeed's settings."""


@without_split_flag
@dataclass
class DistillationConfig(TRLOptions, RemembersWritten, trl.DistillationConfig):
    """`trl.DistillationConfig` with arrowfeed's settings."""
