"""`arrowfeed draft`."""

from dataclasses import dataclass, field
from typing import Any

from arrowfeed.cli.training import help_if_asked, train_and_save, usage

_ABOUT = """\
Train an EAGLE-3 draft for speculative decoding, and save it in the layout that SGLang and vLLM read.
For several devices: accelerate launch --config_file ACCELERATE.yaml -m arrowfeed draft ...

  --model_name_or_path NAME   the target: a folder, or a model on the Hub
  --dataset_name DATA         a file, a glob, a folder, or a dataset on the Hub
  --eval_dataset_name DATA    held-out data, on which accepted length is measured at the end
  --draft_vocab_size N        how many of the target's tokens the draft can propose (32000)
  --ttt_length N              how many tokens ahead the draft is trained (7)
  --shard_target              spread the target over the processes; or --load_in_4bit to quantize it
  --output_dir FOLDER         where the draft goes"""
_EXAMPLE = "arrowfeed draft --config recipes/draft/smollm2_cpu.yaml"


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


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("draft", _ABOUT, _EXAMPLE))
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.cli.splits import check_evaluation

    recipe = read_recipe(argv, "draft")
    args, target = recipe.args, recipe.model
    args.model_init_kwargs = target.options() | (args.model_init_kwargs or {})
    train, test = recipe.datasets()
    check_evaluation(recipe.data, args, test)
    trainer = recipe.trainer_type(target.model_name_or_path, args, train, test)
    train_and_save(trainer, recipe.data.dataset_name, evaluate=True)
