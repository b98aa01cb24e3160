"""Loss and accuracy over the masked tokens, each of which counts the same whatever batch or rank it is in."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from arrowfeed.core.names import IGNORED


class MaskedScoresMixin(Trainer):
    """The models' own loss is a mean over one batch, which Trainer would sum over accumulated batches."""

    _train_counts: torch.Tensor | None = None
    _eval_sums: list[torch.Tensor] | None = None

    def _masked_loss(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
        chosen = labels != IGNORED
        smoothing = self.args.label_smoothing_factor if self.model.training else 0.0
        total = cross_entropy(
            outputs["logits"][chosen].float(), labels[chosen], reduction="sum", label_smoothing=smoothing
        )
        count = chosen if num_items_in_batch is None else torch.as_tensor(num_items_in_batch, device=total.device)
        return total / count.sum().clamp(min=1)

    @torch.no_grad()
    def _score(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        chosen = labels != IGNORED
        logits, labels = logits[chosen], labels[chosen]
        right = logits.argmax(dim=-1) == labels
        if self.model.training:
            counts = torch.stack([right.sum(), chosen.sum()])
            self._train_counts = counts if self._train_counts is None else self._train_counts + counts
        elif self._eval_sums is not None:
            losses = cross_entropy(logits.float(), labels, reduction="none")
            by_token = torch.stack([losses, right.float(), torch.ones_like(losses)], dim=1)
            # By row, so that the rows repeated to fill the last batch of each rank can be left out.
            by_row = by_token.new_zeros(len(chosen), 3).index_add_(0, chosen.nonzero()[:, 0], by_token)
            self._eval_sums.append(self.accelerator.gather_for_metrics(by_row).sum(dim=0).cpu().double())

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._eval_sums = [torch.zeros(3, dtype=torch.float64)]
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        (loss, right, tokens), self._eval_sums = torch.stack(self._eval_sums).sum(dim=0).tolist(), None
        if tokens:
            output.metrics[f"{metric_key_prefix}_masked_accuracy"] = right / tokens
            if self.compute_loss_func == self._masked_loss:
                output.metrics[f"{metric_key_prefix}_loss"] = loss / tokens
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._train_counts is not None:
            (right, tokens), self._train_counts = self.accelerator.reduce(self._train_counts, "sum").tolist(), None
            logs["masked_accuracy"] = right / max(1, tokens)
        super().log(logs, *args, **kwargs)
