"""EAGLE-3 training on transformers' Trainer. The trainer's `model` is the draft; its frozen `target` stays outside."""

import copy
import os
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import IGNORED
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.route.kinds import KINDS
from arrowfeed.route.prepare import PreparedRequest, prepare_splits
from arrowfeed.route.request import Request
from arrowfeed.route.resolve import resolve
from arrowfeed.settings.options import tell
from arrowfeed.settings.resolved import Settings
from arrowfeed.trainers.compat import use_one_gpu
from arrowfeed.trainers.data_record import DataRecord, with_mixed_metrics
from arrowfeed.trainers.override import override_of
from arrowfeed.trainers.stream_loader import ResumableStream
from arrowfeed.trainers.stream_resume import StreamResumeMixin
from arrowfeed.training.eagle3.batches import COLUMNS, accuracies, collate, mean_loss, tally_by_row
from arrowfeed.training.eagle3.config import UNSHARDED, DraftConfig
from arrowfeed.training.eagle3.decoding import prompt_of, speculative_decode
from arrowfeed.training.eagle3.export import load_draft, save_draft, warn_of_misread_layers
from arrowfeed.training.eagle3.loading import TargetSource
from arrowfeed.training.eagle3.model import Eagle3Draft
from arrowfeed.training.eagle3.vocabulary import STREAM_ROWS, count_tokens, read_draft_vocabulary

_NOTHING_LEARNED = (
    "The loss is 0, because the draft's vocabulary lacks every token that the target chose. "
    "Raise draft_vocab_size, or train on the target's own answers."
)


class DraftTrainer(StreamResumeMixin):
    """Trains an EAGLE-3 draft for the target `model`, a name or a loaded causal language model.

    Datasets may also be paths, which `load_data` reads. Other arguments, such as `callbacks`, are Trainer's.
    `save_model` writes the folder that SGLang and vLLM take as a draft model.
    """

    prepare_reports: dict[str, Report]
    """What happened to each dataset, under "train", "eval" or its own key."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: DraftConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **options: Any,
    ) -> None:
        args = args or DraftConfig("draft")
        _check(args, train_dataset)
        # The target's config first and its weights last, so that no fault waits for minutes of loading to show.
        draft = None if args.draft_path is None else load_draft(args.draft_path)
        source = TargetSource(model, args.model_init_kwargs, args.target_layers, draft)
        warn_of_misread_layers(source.text_config, source.layers)
        if args.shard_target:
            source.check_sharding()
        with Peers.of_process_group().together():
            request = resolve(KINDS["draft"], train_dataset, eval_dataset, Settings.of(args))
        args = request.settings.config
        self.args, self.prepare_reports = args, {}
        self.processing_class = processing_class or source.tokenizer()
        if request.train is not None and request.train.is_streamed and args.max_steps <= 0:
            raise ValueError("A stream has no length, so say how long to train with `max_steps`.")
        prepared = self._prepared(request)
        train_dataset, eval_dataset = prepared.train and prepared.train.dataset, prepared.eval_dataset
        tokens = self._vocabulary(train_dataset, source.text_config.vocab_size) if draft is None else np.empty(0)
        self.target = (
            source.load_sharded(args) if args.shard_target and args.world_size > 1 else source.load(args.device)
        )
        if draft is None:
            set_seed(args.seed)
            draft = Eagle3Draft.for_target(self.target, tokens)
        super().__init__(draft, args, collate, train_dataset, eval_dataset, self.processing_class, **options)
        self.label_names, self.model_accepts_loss_kwargs, self._kept_columns = ["labels"], True, COLUMNS
        self._train_tally = self._eval_tally = torch.zeros(3, args.ttt_length, device=args.device)
        self.add_callback(DataRecord(self))

    def _prepare_dataset(
        self, dataset: Dataset, processing_class: Any, args: DraftConfig, dataset_name: str
    ) -> Dataset:
        """A subclass may override this, as it may in TRL's trainers."""
        request = resolve(KINDS["draft"], None, dataset, Settings.of(args), name=dataset_name)
        return prepare_splits(request, processing_class, self.prepare_reports).eval_dataset

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean over the trained tokens of all accumulation steps and ranks, however they fall into rows."""
        targets = self.target.outputs_for(inputs["input_ids"], inputs["position_ids"], inputs["labels"] != IGNORED)
        total, scores = model(targets, self.args.step_weights)
        tally = tally_by_row(scores, targets, inputs["rows"])
        if model.training:
            self._train_tally = self._train_tally + tally.sum(0)
        else:  # Without the rows that were repeated to give every rank a last batch.
            self._eval_tally = self._eval_tally + self.accelerator.gather_for_metrics(tally).sum(0)
        if num_items_in_batch is None:
            loss = total / max(1, len(targets.trained))
        else:
            ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
            loss = total * ranks / num_items_in_batch.clamp(min=1)
        return (loss, {}) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            if logs["loss"] == 0:
                warn(_NOTHING_LEARNED)
            logs.update(accuracies(self.accelerator.reduce(self._train_tally, "sum")))
            self._train_tally = torch.zeros_like(self._train_tally)
        super().log(logs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Data that `evaluate` is given is prepared like the constructor's."""
        is_own = isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict)
        if eval_dataset is not None and eval_dataset is not self.eval_dataset and not is_own:
            eval_dataset = self._prepared_later(eval_dataset, "eval")
        return super().get_eval_dataloader(eval_dataset)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return with_mixed_metrics(self, super().evaluate(*args, **kwargs))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._prepared_later(test_dataset, "test"))

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._eval_tally = torch.zeros_like(self._eval_tally)
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = {"loss": mean_loss(self._eval_tally, self.args.step_weights), **accuracies(self._eval_tally)}
        metrics |= self._accepted_length(dataloader.dataset)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def _accepted_length(self, dataset: Dataset) -> dict[str, float]:
        """Tokens per forward pass of the target, in greedy speculative decoding. The ranks share the prompts."""
        args, stop = self.args, self.target.stop_tokens(self.processing_class)
        limits = {"steps": args.speculative_steps, "max_new_tokens": args.eval_new_tokens, "stop": stop}
        lengths: list[int] = []
        with self.target.together():
            for row in range(args.process_index, min(args.eval_prompts, len(dataset)), args.world_size):
                lengths += speculative_decode(self.target, self.model, prompt_of(dataset[row]), **limits).round_lengths
        totals = torch.tensor([sum(lengths), len(lengths)], device=args.device)
        tokens, rounds = self.accelerator.reduce(totals, "sum").tolist()
        return {"accepted_length": tokens / rounds} if rounds else {}

    def _write_model(self, folder: str, *, to_resume: bool) -> bool:
        if self.args.should_save:
            save_draft(self.model, self.target, folder, to_resume=to_resume)
        return True

    def _prepared(self, request: Request) -> PreparedRequest:
        for split in request.evaluation.values():
            if split.is_streamed:
                raise DataError(
                    f"The {split.name} dataset is a stream, but a draft is evaluated on a Dataset or a file."
                )
        override = override_of(self, DraftTrainer, self.processing_class)
        with Peers.of_process_group().together():
            return prepare_splits(request, self.processing_class, self.prepare_reports, override)

    def _prepared_later(self, data: Any, name: str) -> Any:
        return self._prepared(resolve(KINDS["draft"], None, data, Settings.of(self.args), name=name)).eval_dataset

    def _train_stream(self) -> Any:
        is_stream = isinstance(self.train_dataset, IterableDataset)
        return ResumableStream(self.train_dataset, self.args.process_index, self.args.world_size) if is_stream else None

    def _vocabulary(self, dataset: Any, vocab_size: int) -> np.ndarray:
        args, size = self.args, min(self.args.draft_vocab_size, vocab_size)
        if args.vocab_mapping_path is not None:
            tokens = read_draft_vocabulary(args.vocab_mapping_path, size, vocab_size)
            tell(args, f"  {'vocabulary':<10} {len(tokens):,} tokens from {args.vocab_mapping_path}")
            return tokens
        rows = args.draft_vocab_rows
        if isinstance(dataset, IterableDataset):  # A copy has a report of its own, so no row is counted twice.
            dataset, rows = copy.deepcopy(dataset), rows or STREAM_ROWS
        counts = count_tokens(dataset, vocab_size, rows)
        tokens, where = counts.most_frequent(size), f" in up to {rows:,} first rows" if rows else ""
        covered = f"cover {counts.coverage(tokens):.1%} of those trained{where}"
        tell(args, f"  {'vocabulary':<10} {len(tokens):,} tokens {covered}")
        return broadcast_object_list([tokens])[0]  # A stream may give each rank other first rows.


def _check(args: Any, train_dataset: Any) -> None:
    if not isinstance(args, DraftConfig):
        raise TypeError(f"`args` is a {type(args).__name__}, but must be an arrowfeed.DraftConfig.")
    if train_dataset is None and args.draft_path is None:
        raise ValueError("A new draft needs a train_dataset. To evaluate a saved one, set `draft_path`.")
    if args.draft_path is not None and args.vocab_mapping_path is not None:
        raise ValueError("The draft in draft_path keeps its vocabulary. Leave out vocab_mapping_path.")
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise ValueError(UNSHARDED)
    if args.n_gpu > 1:  # DataParallel would split a batch along an axis that it does not have.
        warn(f"One of the {args.n_gpu} GPUs is used. Start with `accelerate launch` to use all.")
        use_one_gpu(args)
