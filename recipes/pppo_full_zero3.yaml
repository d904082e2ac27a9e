# DPO on all weights of a 7B model, sharded with ZeRO-3 over every GPU. Sized for 8 of 80 GB. Needs deepspeed.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16

dataset_name: trl-lib/ultrafeedback_binarized
max_length: 1024
max_prompt_length: 512

loss_type: pppo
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
output_dir: outputs/pppo_full_zero3

deepspeed:
  bf16: {enabled: auto}
  train_batch_size: auto
  train_micro_batch_size_per_gpu: auto
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero_optimization:
    stage: 3
    stage3_gather_16bit_weights_on_model_save: true
