"""The flags that name a draft's target."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The target: a folder, or a model on the Hub."})
    model_revision: str = field(default="main", metadata={"help": "Its branch, tag or commit."})
    trust_remote_code: bool = field(default=False, metadata={"help": "Run the code that comes with it."})

    @property
    def loading(self) -> dict[str, str | bool]:
        return {"revision": self.model_revision, "trust_remote_code": self.trust_remote_code}


@dataclass
class TargetArguments(ModelArguments):
    dtype: str = field(default="auto", metadata={"help": "The target's precision, and that of the saved draft."})
    attn_implementation: str | None = field(default=None, metadata={"help": "The target's attention kernel."})
    load_in_4bit: bool = field(default=False, metadata={"help": "Quantize the target to NF4, with bitsandbytes."})
    load_in_8bit: bool = field(default=False, metadata={"help": "Quantize the target to 8 bits, with bitsandbytes."})

    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        options: dict[str, Any] = self.loading | {"dtype": self.dtype, "attn_implementation": self.attn_implementation}
        if self.load_in_4bit or self.load_in_8bit:
            from transformers import BitsAndBytesConfig

            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=self.load_in_4bit,
                load_in_8bit=self.load_in_8bit,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype="bfloat16" if self.dtype == "auto" else self.dtype,
            )
        return options
