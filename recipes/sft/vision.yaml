# SmolVLM learns to name small generated pictures in a fixed form. It runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_name: examples/data/shapes.jsonl
output_dir: outputs/sft-vision

# One tile for each picture, where the default would enlarge it to 13 or 17.
processor_kwargs: {do_image_splitting: false}
assistant_only_loss: true
packing: true
max_length: 384
max_images: 4

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [gate_proj, up_proj, down_proj]

learning_rate: 1.0e-3
num_train_epochs: 2
per_device_train_batch_size: 1
gradient_checkpointing: false
logging_steps: 2
save_strategy: "no"
report_to: none
