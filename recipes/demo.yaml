# Teaches a small chat model to prefer metric units, with a bounded, non-convex loss and no reference model.
# The pairs in demo.jsonl are model-written and model-labelled; their figures are approximate.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/demo.jsonl
test_split_size: 0.25
output_dir: outputs/demo

loss_type: pmpo
surrogate: sigmoid
reference_free: true
length_correction: kl
beta: 5.0
margin: 0.5
nll_weight: 0.2

use_peft: true
lora_target_modules: all-linear
learning_rate: 5.0e-4
per_device_train_batch_size: 8
num_train_epochs: 3

eval_on_start: true
eval_strategy: epoch
logging_steps: 3
save_strategy: "no"
report_to: none
