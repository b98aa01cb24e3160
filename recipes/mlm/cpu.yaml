# A tiny encoder from scratch, to try everything without a GPU.
#   arrowfeed mlm --config recipes/mlm/cpu.yaml
tokenizer_name_or_path: google-bert/bert-base-uncased
model_config:
  model_type: modernbert
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 2
dataset_name: examples/data/text.jsonl
output_dir: outputs/mlm-cpu

dataset_type: streaming_mlm
max_length: 128
packing: true
split_long_texts: true

use_cpu: true
learning_rate: 3.0e-3
max_steps: 40
per_device_train_batch_size: 4
logging_steps: 10
save_steps: 20
save_total_limit: 2
report_to: none
