"""`arrowfeed mlm`."""

from arrowfeed.cli.training import help_if_asked, train_and_save, usage

_ABOUT = """\
Pre-train or adapt an encoder by masked language modelling. It takes the flags of transformers' TrainingArguments.
For several devices: accelerate launch --config_file ACCELERATE.yaml -m arrowfeed mlm ...

  --model_name_or_path NAME       a checkpoint to start from: a folder, or a model on the Hub
  --model_config NAME|JSON        start from scratch instead, with this model's architecture or these settings
  --tokenizer_name_or_path NAME   by default the model's
  --dataset_name DATA             a file, a glob, a folder, or a dataset on the Hub
  --eval_dataset_name DATA        files to evaluate on, with --eval_strategy
  --dataset_type TYPE             streaming_mlm prepares the data first, iterable_mlm while training
  --packing                       several texts to a row, where they cannot see each other
  --output_dir FOLDER             where the model goes"""
_EXAMPLE = """\
arrowfeed mlm --model_name_or_path google-bert/bert-base-uncased \\
  --dataset_name examples/data/text.jsonl --output_dir outputs/mlm"""


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("mlm", _ABOUT, _EXAMPLE))
    from arrowfeed.cli.recipe import read_recipe

    recipe = read_recipe(argv, "mlm")
    args = recipe.args
    if recipe.data.is_streamed and args.dataset_type == "streaming_mlm":
        args.dataset_type = "iterable_mlm"
    train, test = recipe.datasets()
    model, tokenizer = recipe.model.open(args.seed)
    trainer = recipe.trainer_type(model, args, train_dataset=train, eval_dataset=test, processing_class=tokenizer)
    train_and_save(trainer, recipe.data.dataset_name, evaluate=args.eval_strategy == "no")
