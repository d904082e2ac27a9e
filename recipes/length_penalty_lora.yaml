# R-DPO: a longer chosen answer counts as partly explained by its length.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dtype: bfloat16
use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear

dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
max_prompt_length: 512

loss_type: rdpo
length_penalty: 0.01
beta: 0.1

learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
gradient_accumulation_steps: 4
eval_strategy: steps
eval_steps: 0.1
save_steps: 0.25
save_total_limit: 1
output_dir: outputs/length_penalty_lora
