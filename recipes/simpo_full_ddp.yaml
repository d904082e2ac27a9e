# SimPO with a target margin and no reference model. All weights train, with one process on each GPU.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct

dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
max_prompt_length: 512

loss_type: simpo
beta: 2.5
margin: 1.25

learning_rate: 8.0e-7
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
output_dir: outputs/simpo_full_ddp
