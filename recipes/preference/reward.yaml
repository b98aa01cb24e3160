# A reward model with LoRA.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/preferences.jsonl
output_dir: outputs/reward

max_length: 1024

use_peft: true
lora_r: 16
lora_target_modules: all-linear
lora_task_type: SEQ_CLS

learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 4
logging_steps: 1
report_to: none
