# KTO with LoRA, on answers labelled good or bad.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/kto.jsonl
output_dir: outputs/kto

max_length: 1024
beta: 0.1

use_peft: true
lora_r: 16
lora_target_modules: all-linear

learning_rate: 5.0e-5
num_train_epochs: 1
per_device_train_batch_size: 4
logging_steps: 1
report_to: none
