# The square loss on all weights of a 7B model, sharded with FSDP2 over every GPU. Sized for 8 of 80 GB.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct

dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
max_prompt_length: 512

loss_type: pppo
choice_loss: square
beta: 0.05

learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
gradient_accumulation_steps: 4
eval_strategy: steps
eval_steps: 0.1
save_steps: 0.25
save_total_limit: 1
output_dir: outputs/pppo_full_fsdp2

fsdp: true
fsdp_config:
  version: 2
  reshard_after_forward: true
