"""Help texts. They are written out because reading them from the config classes would import torch."""

RECIPE_ARGUMENTS = "[[--config] RECIPE.yaml] [--KEY VALUE ...]"
CHECK_ARGUMENTS = f"{RECIPE_ARGUMENTS} [--settings_only]"
COMPARE_ARGUMENTS = "[[--config] RECIPE.yaml] [--objectives NAME ...] [--KEY VALUE ...]"
EVALUATE_ARGUMENTS = "[MODEL ...] [--held_out FILE ...] [--config RECIPE.yaml] [--KEY VALUE ...]"

TRAIN = """\
Every setting can go in the recipe or on the command line, which wins.
`trl-klsts settings` lists them all. The common ones:

  model      --model_name_or_path ID  --dtype bfloat16  --ref_model ID
             --use_peft  --lora_r 16  --load_in_4bit
  data       --dataset_name ID_OR_FILE  --max_length 1024  --max_prompt_length 512
  objective  --loss_type pppo|pmpo|phipo|simpo|orpo|sigmoid|...  --beta 0.1  --margin 0.5
             --choice_loss NAME  --policy_loss NAME  --surrogate NAME  --potential NAME
             --length_correction auto|none|kl|is  --reference_free
  run        --output_dir DIR  --learning_rate 1e-6  --max_steps N  --eval_strategy steps
  launcher   --nproc_per_node N, or any other option of torchrun
             --num_processes N  --accelerate_config zero3, or any other of `accelerate launch`

examples:
  trl-klsts train --config recipe.yaml --learning_rate 5e-7
  trl-klsts train --model_name_or_path ID --dataset_name pairs.jsonl --loss_type simpo
  accelerate launch -m trl_klsts train --config recipe.yaml
"""

CHECK = """\
Takes what `trl-klsts train` takes. It loads the tokenizer and the data, and needs no GPU.

  --settings_only  Load nothing, and print only the resolved settings,
                   as a recipe that `trl-klsts train` accepts.
"""

COMPARE = """\
Takes what `trl-klsts train` takes, in one process, and these:

  --objectives sigmoid simpo '{loss_type: pmpo, surrogate: savage}'
  --grid '{learning_rate: [1e-5, 1e-4]}'   values to try with every objective
  --seeds 0 1 2                            repeat each run
  --baseline NAME                          what differences are from; default: the first
  --held_out FILE ...                      default: the recipe's test split, or one made by prompt

It prints the tables, and saves report.html, report.json and each run's model and recipe
in `output_dir`. Run it again to carry on where it stopped.
"""

EVALUATE = """\
A MODEL is a folder or an id on the Hub, saved by trl-klsts or by TRL. Several are compared.

  --held_out FILE ...   the pairs to measure on
  --config RECIPE.yaml  the recipe that trained the model: gives its held-out split, the model
                        that it started from and, as the default MODEL, its `output_dir`
  --ref_model ID        needed for a fully tuned model that TRL saved
  --beta 0.1            the objective of a model that TRL saved, for calibration
  --output_dir DIR      also save report.html and report.json there
"""

SETTINGS = """\
With words, it lists only the settings whose name contains one of them, and describes each.
"""
