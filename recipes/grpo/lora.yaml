# GRPO with LoRA. The prompts are the example chats without their last answers.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/chat.jsonl
output_dir: outputs/grpo

reward_funcs: [examples.rewards.shared_words]
num_generations: 4
max_completion_length: 48

use_peft: true
lora_r: 16
lora_target_modules: all-linear

learning_rate: 1.0e-5
max_steps: 4
per_device_train_batch_size: 4
logging_steps: 1
save_strategy: "no"
report_to: none
