# SpecForge's EAGLE-3 defaults, for GPUs. Add --shard_target if one does not hold the target. This recipe has not been run.
# accelerate launch --config_file recipes/accelerate/multi_gpu.yaml -m arrowfeed draft \
#   --config recipes/draft/qwen3_8b.yaml --dataset_name YOUR_DATA
# Answers that the target wrote itself make the best data: see `arrowfeed regenerate`.
model_name_or_path: Qwen/Qwen3-8B
dtype: bfloat16
output_dir: outputs/draft-qwen3-8b

draft_vocab_size: 32000
ttt_length: 7
max_length: 4096

bf16: true
learning_rate: 1.0e-4
num_train_epochs: 2
save_steps: 2000
save_total_limit: 2
report_to: none
