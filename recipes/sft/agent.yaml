# Agent traces with reasoning and tool calls. Each turn is trained as it is served, and each conversation is one tree.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/agent.jsonl
output_dir: outputs/sft-agent

# SmolLM2's own template has no reasoning, so it borrows Qwen3's from TRL. A reasoning model needs no such line.
chat_template_path: trl:qwen3
assistant_only_loss: true
max_length: 2048

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

learning_rate: 1.0e-3
# This is about a minute on a CPU. Remove it to train on all of the data.
max_steps: 6
per_device_train_batch_size: 1
logging_steps: 1
save_strategy: "no"
report_to: none
