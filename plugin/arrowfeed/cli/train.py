"""`arrowfeed sft`, `dpo`, `kto`, `reward`, `grpo`, `rloo` and `distill`."""

from functools import partial
from typing import Any

from arrowfeed.cli.training import help_if_asked, usage

_ABOUT = """\
Train with TRL's {trainer}, on data prepared by arrowfeed. It takes the flags of `trl {trls}`.
For several devices: accelerate launch --config_file ACCELERATE.yaml -m arrowfeed {command} ...

  --model_name_or_path NAME   a folder, or a model on the Hub
  --dataset_name DATA         a file, a glob, a folder, or a dataset on the Hub
  --eval_dataset_name DATA    files to evaluate on, with --eval_strategy
  --dataset_columns MAP       your names for the columns, as in prompt=question{answer}
  --on_bad_row error|skip     what to do with a row that cannot be used
  --fold_batches auto|true|false
                              compute each distinct prefix token of a batch once
  --max_batch_tokens N        the most tokens that one forward pass computes
  --output_dir FOLDER         where the model goes"""
_EXAMPLE = """\
arrowfeed {command} --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
  --dataset_name examples/data/{file} --output_dir outputs/{command}"""


def _train(argv: list[str], *, command: str, trainer: str, file: str, answer: str) -> None:
    trls = "distillation" if command == "distill" else command
    about = _ABOUT.format(command=command, trls=trls, trainer=trainer, answer=answer)
    help_if_asked(argv, usage(command, about, _EXAMPLE.format(command=command, file=file)))
    import trl

    from arrowfeed.chat.compat import is_processor
    from arrowfeed.cli.recipe import read_recipe
    from arrowfeed.cli.training import train_and_save
    from arrowfeed.core.compat import hide_from_ddp

    recipe = read_recipe(argv, command)
    args, model = recipe.args, recipe.model
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    if quantization := trl.get_quantization_config(model):
        args.model_init_kwargs["quantization_config"] = quantization
    judges = {"reward_funcs": recipe.data.rewards()} if recipe.kind.takes_rewards else {}
    if command == "distill":
        judges["teacher_model"] = _teacher(args, loading)
    train, test = recipe.datasets()
    built = recipe.trainer_type(
        model=model.model_name_or_path,
        args=args,
        train_dataset=train,
        eval_dataset=test,
        processing_class=recipe.processing_class(),
        peft_config=trl.get_peft_config(model),
        **judges,
    )
    if not is_processor(built.processing_class) and hasattr(built.model.config, "vision_config"):
        from arrowfeed.trainers.trl.images import keep_processor_files

        keep_processor_files(built, model.model_name_or_path, model.model_revision)
    if recipe.data.ignore_bias_buffers:
        flags = [name for name, buffer in built.model.named_buffers() if str(buffer.dtype) == "torch.bool"]
        hide_from_ddp(built.model, flags)
    train_and_save(built, recipe.data.dataset_name, evaluate=args.eval_strategy == "no")


def _teacher(args: Any, loading: dict[str, Any]) -> Any:
    """Return the teacher's name, or several by their ids. Each is loaded in the student's precision and kernels."""
    if (names := args.teacher_model_name_or_path) is None:
        raise ValueError("Say which model teaches with --teacher_model_name_or_path: a folder, or a name on the Hub.")
    usual, given = loading | {"revision": args.teacher_model_revision}, args.teacher_model_init_kwargs or {}
    if isinstance(names, dict):
        args.teacher_model_init_kwargs = given | {key: usual | given.get(key, {}) for key in names}
    else:
        args.teacher_model_init_kwargs = usual | given
    return names


sft = partial(_train, command="sft", trainer="SFTTrainer", file="chat.jsonl", answer=",completion=answer")
dpo = partial(_train, command="dpo", trainer="DPOTrainer", file="preferences.jsonl", answer=",chosen=answer")
kto = partial(_train, command="kto", trainer="KTOTrainer", file="kto.jsonl", answer=",completion=answer")
reward = partial(_train, command="reward", trainer="RewardTrainer", file="preferences.jsonl", answer=",chosen=answer")
_REWARDED = "chat.jsonl --reward_funcs think_format_reward"
grpo = partial(_train, command="grpo", trainer="GRPOTrainer", file=_REWARDED, answer="")
rloo = partial(_train, command="rloo", trainer="RLOOTrainer", file=_REWARDED, answer="")
_TAUGHT = "chat.jsonl --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct"
distill = partial(_train, command="distill", trainer="DistillationTrainer", file=_TAUGHT, answer="")
