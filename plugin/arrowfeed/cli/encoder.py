"""The encoder and the tokenizer that the flags of `arrowfeed mlm` name."""

from dataclasses import dataclass
from typing import Any

from arrowfeed.settings.options import json_object, setting


@dataclass
class EncoderArguments:
    model_name_or_path: str | None = setting(None, "A checkpoint to start from.")
    model_config: dict[str, Any] | str | None = setting(
        None, "Start from scratch, with the architecture of this model, or with these settings and their model_type."
    )
    tokenizer_name_or_path: str | None = setting(None, "By default the model's.")
    attn_implementation: str | None = setting(None, "Packing needs sdpa or eager.")
    dtype: str = setting("float32", "Of the weights. For mixed precision, keep it and set bf16.")
    trust_remote_code: bool = setting(False, "Run the code that comes with a model on the Hub.")

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self.tokenizer_name_or_path or self.model_name_or_path or self.model_config
        if not isinstance(name, str) or name.lstrip().startswith("{"):
            raise ValueError("A model from scratch needs a tokenizer. Name one with --tokenizer_name_or_path.")
        return AutoTokenizer.from_pretrained(name, trust_remote_code=self.trust_remote_code)

    def open(self, seed: int) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        from transformers import AutoConfig

        from arrowfeed.training.mlm.model import open_encoder

        if (self.model_name_or_path is None) == (self.model_config is None):
            raise ValueError(
                "Give either --model_name_or_path, a checkpoint, or --model_config, to start from scratch."
            )
        model = self.model_name_or_path or self.model_config
        if isinstance(model, str) and model.lstrip().startswith("{"):
            model = json_object("model_config", model)
        tokenizer, trust = self.tokenizer(), {"trust_remote_code": self.trust_remote_code}
        if isinstance(model, str) and self.model_config is not None:
            model = AutoConfig.from_pretrained(model, **trust)
        loading = {"attn_implementation": self.attn_implementation, "dtype": self.dtype, **trust}
        return open_encoder(model, tokenizer, seed, **loading), tokenizer
