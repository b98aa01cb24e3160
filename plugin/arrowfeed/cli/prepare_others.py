"""The recipes of `arrowfeed mlm` and `arrowfeed draft`, for the commands that only prepare."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer

from arrowfeed.cli.draft import TargetArguments
from arrowfeed.cli.prepare import NO_STREAM
from arrowfeed.cli.recipe import without_devices
from arrowfeed.cli.splits import DataArguments
from arrowfeed.cli.training import load_splits, parse
from arrowfeed.engine.export import check_destination
from arrowfeed.io.files import as_path
from arrowfeed.settings.written import settings_of
from arrowfeed.training.eagle3.config import DraftConfig
from arrowfeed.training.prepare import Prepared, prepare_dataset


@dataclass(frozen=True)
class DraftRecipe:
    """With the methods of a `Recipe` that `inspect` calls."""

    data: DataArguments
    args: Any
    model: TargetArguments
    kind = "draft"

    @classmethod
    def read(cls, argv: list[str], command: str) -> "DraftRecipe":
        return cls(*parse(argv, command, DataArguments, without_devices(DraftConfig), TargetArguments))

    def datasets(self) -> tuple[Any, Any]:
        return load_splits(self.data, self.kind, self.args)

    def prepare(self, train: Any, test: Any = None, **settings: Any) -> Prepared:
        own = {name: settings.get(name, value) for name, value in settings_of(self.args).items()}
        own["max_length"] = own["max_length"] or 2**30  # A draft's config has no value for no limit.
        return prepare_dataset(train, self._tokenizer, self.kind, eval_dataset=test, **own)

    def predict_folding(self, prepared: Prepared) -> None:
        """A draft's batches have no padding, and are not folded."""

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.model.model_name_or_path, **self.model.loading)


def prepared_for(kind: str, argv: list[str], output: str | None) -> tuple[Prepared, dict[str, str], Any]:
    """With the names of the recipe's splits, and its config."""
    if output is not None:
        check_destination(as_path(output))
    if kind == "mlm":
        return _mlm(argv)
    recipe = DraftRecipe.read(argv, "prepare")
    if recipe.data.is_streamed:
        raise ValueError(NO_STREAM)
    train, test = recipe.datasets()
    return recipe.prepare(train, test), recipe.data.split_names(test), recipe.args


def _mlm(argv: list[str]) -> tuple[Prepared, dict[str, str], Any]:
    from arrowfeed.cli.mlm_recipe import EncoderArguments, find_texts
    from arrowfeed.training.mlm.config import MLMConfig

    data, args, encoder = parse(argv, "prepare", DataArguments, without_devices(MLMConfig), EncoderArguments)
    if data.is_streamed or args.dataset_type != "streaming_mlm":
        raise ValueError("Only dataset_type streaming_mlm, without streaming, is prepared ahead of time.")
    tokenizer, (train, test) = encoder.tokenizer(), find_texts(data, args)
    return (
        prepare_dataset(train, tokenizer, "mlm", eval_dataset=test, **settings_of(args)),
        data.split_names(test),
        args,
    )
