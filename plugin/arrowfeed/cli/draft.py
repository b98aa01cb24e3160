"""`arrowfeed draft`."""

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
