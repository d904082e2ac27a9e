"""Nothing piles up as a run goes on."""

import gc

import psutil
import pytest
import torch
from transformers import TrainerCallback

from tests.tiny import tiny_model, tiny_pairs
from tests.training.runs import make_trainer

STEPS = 2000


class Measure(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % 500 == 0:
            gc.collect()
            tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
            self.at[state.global_step] = psutil.Process().memory_info().rss / 1e6, tensors


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps_of_new_pairs(tmp_path):
    trainer = make_trainer(
        tmp_path,
        model=tiny_model(num_hidden_layers=1),
        data=tiny_pairs(2 * STEPS),
        loss_type=["pppo", "hinge"],
        per_device_train_batch_size=2,
        max_steps=STEPS,
        learning_rate=1e-3,
        logging_steps=100,
        eval_dataset=tiny_pairs(seed=1),
        eval_strategy="steps",
        eval_steps=100,
        save_strategy="steps",
        save_steps=100,
        save_total_limit=1,
    )
    trainer.add_callback(measure := Measure())
    trainer.train()
    print("step: (resident MB, live tensors)", measure.at)
    (early_size, early_tensors), (late_size, late_tensors) = measure.at[500], measure.at[STEPS]
    assert late_tensors <= early_tensors
    assert late_size - early_size < 15
