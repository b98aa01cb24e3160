# Every weight, on plain text. Long documents are split instead of cut, so no token is lost.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/text.jsonl
output_dir: outputs/sft-full

packing: true
packing_strategy: bfd_split
max_length: 1024

learning_rate: 2.0e-5
lr_scheduler_type: cosine
num_train_epochs: 1
per_device_train_batch_size: 4
logging_steps: 10
save_steps: 500
save_total_limit: 2
report_to: none
