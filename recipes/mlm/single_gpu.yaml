# Adapt a trained encoder to your own texts. They are tokenized once, and masked afresh in each epoch.
#   accelerate launch --config_file recipes/accelerate/single_gpu.yaml -m arrowfeed mlm --config recipes/mlm/single_gpu.yaml
model_name_or_path: answerdotai/ModernBERT-base
attn_implementation: sdpa
dataset_name: examples/data/text.jsonl
output_dir: outputs/mlm-adapted

dataset_type: streaming_mlm
max_length: 512
packing: true
split_long_texts: true
mlm_probability: 0.3

bf16: true
learning_rate: 5.0e-5
num_train_epochs: 3
per_device_train_batch_size: 16
logging_steps: 10
save_steps: 500
save_total_limit: 2
report_to: none
