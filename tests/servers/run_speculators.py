"""Convert a draft with speculators, load it and unroll it: `run_speculators.py TARGET DRAFT JOB.pt RESULT.pt`."""

import json
import sys
from pathlib import Path

import torch
from speculators.convert import convert_model
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

LAYERS = "eagle_aux_hidden_state_layer_ids"


@torch.no_grad()
def main(target, draft_folder, job_file, result_file):
    job, converted = torch.load(job_file), str(Path(result_file).with_name("converted"))
    # The converter does not read the layers from the folder: it has to be told them.
    layers = json.loads(Path(draft_folder, "config.json").read_text())[LAYERS]
    convert_model(draft_folder, target, "eagle3", converted, validate_device="cpu", **{LAYERS: layers})
    config = Eagle3SpeculatorConfig.from_pretrained(converted)
    config.transformer_layer_config._attn_implementation = "eager"
    draft = Eagle3DraftModel.from_pretrained(converted, config=config)

    logits, ids = [], job["ids"][None, 1:]
    draft.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output[0]))
    draft(job["features"][None, :-1], ids, torch.zeros_like(ids), ttt_steps=job["steps"])
    weights = {name: weight for name, weight in draft.state_dict().items() if not name.startswith("verifier_")}
    torch.save({"weights": weights, "layers": draft.target_layer_ids, "logits": logits}, result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
