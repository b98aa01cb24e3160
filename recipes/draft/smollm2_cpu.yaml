# A small draft that a laptop can train. The example data only shows that it runs: give --dataset_name your own.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/chat.jsonl
output_dir: outputs/draft-smollm2

dtype: float32  # Many CPUs are several times slower in bfloat16.
draft_vocab_size: 4096
ttt_length: 3
max_length: 512

learning_rate: 1.0e-3
warmup_steps: 0.05
num_train_epochs: 1
report_to: none
