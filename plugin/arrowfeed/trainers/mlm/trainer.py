"""transformers' Trainer for masked language modelling, from texts."""

import math
from dataclasses import replace
from typing import Any

from torch.utils.data import Subset
from transformers import AutoTokenizer, TrainerCallback

from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.route.kinds import KINDS
from arrowfeed.route.prepare import PreparedRequest, prepare_splits
from arrowfeed.route.request import Request
from arrowfeed.route.resolve import resolve
from arrowfeed.settings.resolved import Settings
from arrowfeed.trainers.compat import has_whole_weights, is_sharded
from arrowfeed.trainers.data_record import DataRecord, with_mixed_metrics
from arrowfeed.trainers.mlm.scores import MaskedScoresMixin
from arrowfeed.trainers.stream_resume import StreamResumeMixin
from arrowfeed.training.mlm.config import MLMConfig, data_seed
from arrowfeed.training.mlm.dataset import EpochSampler, StreamingMLMDataset, in_a_bucket
from arrowfeed.training.mlm.isolation import Isolation
from arrowfeed.training.mlm.items import collate_trimmed
from arrowfeed.training.mlm.model import check_fit, open_encoder
from arrowfeed.training.mlm.stream import IterableMLMDataset
from arrowfeed.training.shard_order import order_for

_OUR_DATASETS = StreamingMLMDataset | IterableMLMDataset


class MLMTrainer(MaskedScoresMixin, StreamResumeMixin):
    """Trains an encoder to predict masked tokens, and logs `masked_accuracy` beside each loss.

    Args:
        model: A model, or a checkpoint's name or folder. A config, or a dict of its settings, starts from scratch.
        args: An `MLMConfig`.
        train_dataset: Texts, as a path, a Hub name or a `datasets` dataset. A torch dataset is used as it is.
        eval_dataset: The same, or a dict of them. Its masks are fixed.
        processing_class: The tokenizer. By default the checkpoint's.

    The other arguments are those of `transformers.Trainer`.
    """

    _kept_columns = ("document_ids",)

    def __init__(
        self,
        model: Any = None,
        args: MLMConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        args = args or MLMConfig()
        if not isinstance(args, MLMConfig):
            raise ValueError(f"`args` is a {type(args).__name__}, but must be an arrowfeed.MLMConfig.")
        checkpoint = model if isinstance(model, str) else getattr(model, "name_or_path", None)
        if processing_class is None and checkpoint:
            processing_class = AutoTokenizer.from_pretrained(checkpoint)
        with Peers.of_process_group().together():
            request = resolve(KINDS["mlm"], train_dataset, eval_dataset, Settings.of(args))
        args = request.settings.config
        self.args, self.processing_class = args, processing_class
        self.prepare_reports: dict[str, Report] = {}
        self._isolation: Isolation | None = None
        self.model = open_encoder(model, processing_class, args.seed)
        if self.model is not None and args.packing:  # Refused before the data is prepared, which may take long.
            self._isolation = Isolation.known_for(self.model)
            if self._isolation is None and has_whole_weights(self.model):
                self._isolation = Isolation.for_model(self.model, args.max_length)
        prepared = self._prepared(request)
        super().__init__(
            self.model,
            args,
            data_collator or collate_trimmed,
            prepared.train and prepared.train.dataset,
            prepared.eval_dataset,
            processing_class,
            **kwargs | {"compute_loss_func": kwargs.get("compute_loss_func") or self._masked_loss},
        )
        if is_sharded(self):  # A rank without weights tries the model at the first batch, and needs all others for it.
            self._isolation = None
        self.model_accepts_loss_kwargs = False
        self.add_callback(_FreshMasks())
        self.add_callback(DataRecord(self))

    def _prepared(self, request: Request) -> PreparedRequest:
        with Peers.of_process_group().together():
            prepared = prepare_splits(request, self.processing_class, self.prepare_reports)
        for rows in prepared.splits:
            if isinstance(rows.dataset, _OUR_DATASETS) and hasattr(self.model, "config"):
                check_fit(self.model.config, rows.dataset.tokenizer, rows.dataset.layout.length)
        return prepared

    def _for_evaluation(self, data: Any, name: str = "eval") -> Any:
        return self._prepared(resolve(KINDS["mlm"], None, data, Settings.of(self.args), name=name)).eval_dataset

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_own = (
            isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict) and eval_dataset in self.eval_dataset
        )
        if eval_dataset is not None and not is_own:
            eval_dataset = self._for_evaluation(eval_dataset)
        return with_mixed_metrics(self, super().evaluate(eval_dataset, *args, **kwargs))

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._for_evaluation(test_dataset, "test"), *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        data, args = self.train_dataset, self.args
        if isinstance(data, _OUR_DATASETS) and data.rate.final is not None and data.rate.rows is None:
            rows = args.max_steps * self.get_total_train_batch_size(args)
            data.rate = replace(data.rate, rows=rows if rows > 0 else math.ceil(args.num_train_epochs * len(data)))
        return super().get_train_dataloader()

    def _train_stream(self) -> IterableMLMDataset | None:
        if not isinstance(stream := self.train_dataset, IterableMLMDataset):
            return None
        if stream.epochs is not None:
            raise ValueError("Leave out the stream's `epochs`, so that no rank runs out of rows, and set max_steps.")
        if getattr(getattr(self.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
            raise ValueError("Tensor and context parallelism need dataset_type='streaming_mlm'.")
        stream.rank, stream.world_size = self.args.process_index, self.args.world_size
        return stream

    def _sampler_for(self, dataset: Any) -> Any:
        is_random = getattr(self.args, "train_sampling_strategy", "random") == "random"
        if not isinstance(dataset, StreamingMLMDataset) or getattr(self.args, "group_by_length", False):
            return None
        order = order_for(self, in_a_bucket(dataset))
        return EpochSampler(dataset, data_seed(self.args), order) if is_random or order else None

    def _isolate(self, wrapped: Any, length: int) -> Isolation:
        if self._isolation is None:
            length = self.args.max_length if self.args.packing else length
            self._isolation = Isolation.for_model(self.model, length, wrapped if is_sharded(self) else None)
        return self._isolation

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs, labels = dict(inputs), inputs["labels"]
        if (documents := inputs.pop("document_ids", None)) is not None:
            inputs |= self._isolate(model, documents.shape[1]).inputs(documents, self.model.dtype)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self._score(outputs["logits"], labels)
        return (loss, outputs) if return_outputs else loss


class _FreshMasks(TrainerCallback):
    """accelerate tells a dataset of a new epoch only with some samplers, and never through a Subset."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        data: Any = getattr(kwargs["train_dataloader"], "dataset", None)
        while isinstance(data, Subset):
            data = data.dataset
        if hasattr(data, "set_epoch"):
            data.set_epoch(int(state.epoch or 0))
