"""Run by two ranks: a whole run and a resumed one, with each dataset type."""

import json
import sys
from pathlib import Path

import torch

from arrowfeed import MLMConfig, MLMTrainer
from tests.training.mlm.tiny import SIZES, table, texts, wordpiece


def run(output, resume=None, **settings):
    seen = []

    class Recording(MLMTrainer):
        def training_step(self, model, inputs, *args):
            seen.extend(inputs["labels"].where(inputs["labels"] != -100, inputs["input_ids"])[:, 1:3].tolist())
            return super().training_step(model, inputs, *args)

    own = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "max_length": 32,
        "max_steps": 5,
        "save_steps": 2,
    }
    own |= {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "per_device_train_batch_size": 2}
    args = MLMConfig(output_dir=str(output), per_device_eval_batch_size=4, logging_steps=1, **own | settings)
    data = {"train_dataset": table(texts(40)), "eval_dataset": table(texts(11, seed=1))}
    trainer = Recording({"model_type": "modernbert", **SIZES}, args, processing_class=wordpiece(), **data)
    trainer.train(resume_from_checkpoint=resume and str(output / resume))
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
    accuracies = [entry["masked_accuracy"] for entry in trainer.state.log_history if "masked_accuracy" in entry]
    return {"seen": seen, "weights": weights, "accuracies": accuracies, "metrics": trainer.evaluate()}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for kind in ("streaming_mlm", "iterable_mlm"):
        results[kind] = [run(folder / kind, resume, dataset_type=kind) for resume in (None, "checkpoint-2")]
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
