"""`arrowfeed try-draft`."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from arrowfeed.cli.regenerate import ChatArguments, load_chats
from arrowfeed.cli.target import TargetArguments
from arrowfeed.cli.training import help_if_asked, parse, usage
from arrowfeed.core.errors import printable

_ABOUT = """\
Generate greedily with a target and its draft, and print the answers and the accepted length: the tokens that each pass
of the target gives.

  --model_name_or_path NAME   the target: a folder, or a model on the Hub
  --draft_path FOLDER         the saved draft
  --prompt TEXT [TEXT ...]    a user's messages
  --dataset_name DATA         or chats, of which the first --max_rows (8) are answered from their first question
  --max_new_tokens N          the longest answer (128)
  --speculative_steps N       tokens that the draft proposes in each round (3)"""
_EXAMPLE = """\
arrowfeed try-draft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --draft_path outputs/draft-smollm2 \\
  --prompt 'What is 12 times 12?'"""


@dataclass
class _Trying(ChatArguments):
    draft_path: str | None = field(default=None, metadata={"help": "The folder of the saved draft."})
    prompt: list[str] | None = field(default=None, metadata={"help": "A user's messages, each answered on its own."})
    max_rows: int | None = field(default=8, metadata={"help": "Only this many first rows of the dataset."})
    max_new_tokens: int = field(default=128, metadata={"help": "The longest answer."})
    speculative_steps: int = field(default=3, metadata={"help": "Tokens that the draft proposes in each round."})


def main(argv: list[str]) -> None:
    help_if_asked(argv, usage("try-draft", _ABOUT, _EXAMPLE))
    from arrowfeed.cli.splits import DataArguments
    from arrowfeed.training.eagle3.trial import try_draft

    data, target, args = parse(argv, "try-draft", DataArguments, TargetArguments, _Trying)
    if args.draft_path is None:
        raise ValueError("Name the draft with --draft_path: the output_dir of `arrowfeed draft`.")
    if (args.prompt is None) == (data.dataset_name is None):
        raise ValueError("Give either --prompt or --dataset_name.")
    prompts: Any = args.prompt
    if prompts is None:
        chats = (chat for chat in load_chats(data, args)[0] if not isinstance(chat, str))
        prompts = [chat.first_prompt() for chat in islice(chats, args.max_rows)]
    limits = {"max_new_tokens": args.max_new_tokens, "speculative_steps": args.speculative_steps}
    trial = try_draft(target.model_name_or_path, args.draft_path, prompts, model_init_kwargs=target.options(), **limits)
    for text in trial.texts:
        print(printable(text, keep="\n"), end="\n\n")
    print(trial)
