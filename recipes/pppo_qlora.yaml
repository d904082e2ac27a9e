# Matsushita's loss on a 7B model in 4 bits, on one GPU. Needs the `bitsandbytes` extra.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
load_in_4bit: true
use_peft: true
lora_r: 64
lora_alpha: 64
lora_target_modules: all-linear

dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
max_prompt_length: 512

loss_type: pppo
choice_loss: matsushita
beta: 0.1

learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
gradient_accumulation_steps: 8
eval_strategy: steps
eval_steps: 0.1
save_steps: 0.25
save_total_limit: 1
output_dir: outputs/pppo_qlora
