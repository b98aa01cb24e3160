"""Run on two ranks: in each step, one of them has no image."""

import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from tests.images import image_chats, model_of, processor_of
from tests.trainers.trl import both

SETTINGS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.01}
WAYS = {
    "as it comes": {},
    "every weight needed": {"ddp_find_unused_parameters": False},
    "packed": {"ddp_find_unused_parameters": False, "packing": True, "max_length": 280, "max_images": 2},
}


def rows_in(folder):
    rows = image_chats(folder, 3)[1:]
    return [
        {"prompt": row["messages"][:1], "completion": [both.assistant("word " * 30)], "images": row["images"]}
        for row in rows
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, settings in WAYS.items():
        processor = processor_of("smolvlm")
        (own := folder / os.environ["RANK"]).mkdir(exist_ok=True)
        model = model_of("smolvlm", processor)
        trainer = both.ours(rows_in(own), processor, model=model, per_device_train_batch_size=1, **SETTINGS | settings)
        assert sorted(len(row["image_refs"]) for row in trainer.train_dataset) == [0, 2]
        assert not trainer.prepare_reports["train"].tokens_cut
        trainer.train()
        if trainer.args.process_index == 0:
            save_file(model.state_dict(), folder / f"{name}.safetensors")
