# Pre-train from scratch on a corpus too large to prepare first. After a stop, add --resume_from_checkpoint true.
#   accelerate launch --config_file recipes/accelerate/multi_gpu.yaml -m arrowfeed mlm --config recipes/mlm/multi_gpu.yaml
model_config: answerdotai/ModernBERT-base
attn_implementation: sdpa
# About 10 billion tokens of English web pages, in Parquet: https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu
dataset_name: HuggingFaceFW/fineweb-edu
dataset_config: sample-10BT
output_dir: outputs/mlm-pretrained

dataset_type: iterable_mlm
dataset_kwargs:
  shuffle_buffer: 20000
max_length: 1024
packing: true
split_long_texts: true
mlm_probability: 0.3
final_mlm_probability: 0.15

bf16: true
learning_rate: 5.0e-4
warmup_steps: 2000
weight_decay: 0.01
max_steps: 40000
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
dataloader_num_workers: 2
ddp_find_unused_parameters: false
logging_steps: 50
save_steps: 1000
save_total_limit: 2
report_to: none
