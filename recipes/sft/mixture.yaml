# Three sources of different shapes, without duplicates or test questions, and with a loss for each.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/sft-mixture

datasets:
  - path: examples/data/chat.jsonl
    share: 0.5
    assistant_only_loss: true
  - path: examples/data/sums.jsonl
    share: 0.3
    max_repeats: 3
    dataset_columns: {prompt: question, completion: answer}
    as_chat: true
  - path: examples/data/text.jsonl
    alias: notes
    share: 0.2
share_of: tokens
test_split_size: 0.1
dedup: near
decontaminate: [examples/data/sums_test.jsonl]

packing: true
max_length: 256

use_peft: true
lora_target_modules: all-linear

learning_rate: 1.0e-3
num_train_epochs: 2
per_device_train_batch_size: 2
eval_strategy: epoch
logging_steps: 2
save_strategy: "no"
report_to: none
