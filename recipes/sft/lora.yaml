# LoRA on the assistant's turns, packed. `make demo` runs this.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/chat.jsonl
output_dir: outputs/sft-lora

assistant_only_loss: true
packing: true
max_length: 256

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

learning_rate: 1.0e-3
num_train_epochs: 3
per_device_train_batch_size: 2
logging_steps: 2
save_strategy: "no"
report_to: none
