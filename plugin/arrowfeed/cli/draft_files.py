"""`arrowfeed prepare --format specforge` and `--format speculators`: files for other trainers of drafts."""

import shlex
from dataclasses import dataclass, field

from arrowfeed.cli.target import ModelArguments
from arrowfeed.cli.training import help_if_asked, parse, usage
from arrowfeed.core.errors import printable

_WRITES = {
    "specforge": """\
Write the two files that let an unmodified SpecForge skip its own preparation: prompts.jsonl for `data.prompts_path`,
and vocab_mapping.pt for `model.vocab_mapping_path`. No weights are loaded.""",
    "speculators": """\
Write the folder that speculators takes as --data-path: rows of input_ids, loss_mask and seq_len, and token_freq.pt.
No weights are loaded, and no server is needed.""",
}
_FLAGS = """

  --model_name_or_path NAME   the target: a folder, or a model on the Hub
  --dataset_name DATA         a file, a glob, a folder, or a dataset on the Hub
  --chat_template NAME        a name in SpecForge's registry; by default the tokenizer's own template
  --max_length N              longer examples are cut (2048)
  --draft_vocab_size N        as in the draft's config (32000)
  --output_dir FOLDER         where the files go"""
_EXAMPLE = """\
arrowfeed prepare --format {kind} --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
  --dataset_name examples/data/chat.jsonl --output_dir outputs/{kind}"""


@dataclass
class _Output:
    output_dir: str = field(metadata={"help": "Where the files go."})
    shuffle_seed: int = field(default=42, metadata={"help": "Orders the rows, which are stored shuffled."})


def main(kind: str, argv: list[str]) -> None:
    command = f"prepare --format {kind}"
    help_if_asked(argv, usage(command, _WRITES[kind] + _FLAGS, _EXAMPLE.format(kind=kind)))
    from transformers import AutoConfig

    from arrowfeed.cli.recipe import DraftRecipe
    from arrowfeed.cli.splits import DataArguments
    from arrowfeed.engine.disk import explaining_no_room
    from arrowfeed.hosts.specforge import masked_batches
    from arrowfeed.io.files import local_path
    from arrowfeed.route.kinds import KINDS
    from arrowfeed.trainers import specforge, speculators
    from arrowfeed.training.eagle3.config import DraftDataOptions
    from arrowfeed.training.eagle3.vocabulary import TokenCounts

    data, options, target, output = parse(argv, command, DataArguments, DraftDataOptions, ModelArguments, _Output)
    if data.is_streamed or data.eval_dataset_name or options.test_split_size:
        raise ValueError(
            "One whole dataset is written at a time. Leave out streaming, eval_dataset_name and test_split_size."
        )
    folder = local_path(output.output_dir, "--output_dir").absolute()
    if kind == "speculators":
        speculators.check_unused(folder)
    # The map is as long as the target's head, which is often longer than its tokenizer.
    vocab_size = AutoConfig.from_pretrained(target.model_name_or_path, **target.loading).get_text_config().vocab_size
    recipe = DraftRecipe(KINDS["draft"], data, options, target)
    prepared = recipe.prepare(recipe.datasets()[0]).dataset
    if "seq_lengths" in prepared.column_names:
        raise ValueError(f"{data.dataset_name} is packed, and {kind} takes one example to a row. Give the source data.")
    prepared = prepared.shuffle(output.shuffle_seed, keep_in_memory=True)

    counts = TokenCounts.of(masked_batches(prepared), vocab_size)
    size = min(options.draft_vocab_size, vocab_size)
    with explaining_no_room(str(folder), "choose another --output_dir, then run again"):
        if kind == "speculators":
            speculators.save_folder(prepared, counts, folder)
            print(printable(f"Give speculators --data-path {shlex.quote(str(folder))} --draft-vocab-size {size}"))
            return
        tokens = counts.most_frequent(options.draft_vocab_size)  # It has to be the size in SpecForge's config.
        specforge.save_prompts(masked_batches(prepared), prompts := folder / "prompts.jsonl")
        specforge.save_vocabulary_map(tokens, vocab_size, mapping := folder / "vocab_mapping.pt")
    print(f"In SpecForge's config, remove data.train_data_path and set\n  data.prompts_path: {printable(str(prompts))}")
    print(f"  model.vocab_mapping_path: {printable(str(mapping))}")
