"""One rank of two that save and resume: `python -m tests.checkpoints.on_ranks ENGINE FOLDER`."""

import shutil
import sys
import time

import pytest
import torch
from peft import get_peft_model

from tests.distributed import worker
from tests.distributed.job import whole
from tests.distributed.scenarios import SCENARIOS, scenario
from tests.tiny import tiny_model
from tests.training.runs import logged, lora
from trl_klsts.training.record import read_record

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-3}


def ending(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    trained = {name: whole(weight) for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    return trained, logged(trainer), logged(trainer, "num_tokens")[-1]


def assert_resumes(job, make_model, **settings):
    trainer = job.trainer(make_model(), **SAVING | settings)
    expected = job.train(trainer)["weights"].values(), logged(trainer), logged(trainer, "num_tokens")[-1]
    output = job.folder / "output"
    if job.rank == 0:  # as a kill of stock TRL leaves them
        (output / "checkpoint-3/trainer_state.json").unlink()
        next((output / "checkpoint-2").rglob("*optim*.[pb]*")).write_bytes(b"PK")
    weights, *figures = ending(job.trainer(make_model(), save_total_limit=1, **SAVING | settings), resume=True)
    torch.testing.assert_close([*weights.values(), *figures], [*expected[0], *expected[1:]], rtol=0, atol=1e-6)
    assert [path.name for path in output.iterdir() if path.is_dir()] == ["checkpoint-3"]
    return read_record(output / "checkpoint-3").reference.identity


@scenario
def synced_reference(job):
    path = job.saved_model()
    identity = assert_resumes(job, lambda: path, sync_ref_model=True, ref_model_sync_steps=1)
    with pytest.raises(ValueError, match="other weights"):
        ending(job.trainer(job.saved_model("other", seed=1), sync_ref_model=True, ref_model_sync_steps=1), True)
    return identity


@scenario
def pretrained_adapter(job):
    return assert_resumes(job, lambda: get_peft_model(tiny_model(), lora(init_lora_weights=False)))


@scenario
def slow_rank_and_separate_disks(job):
    def trainer_on(folder, **settings):
        args = job.config(save_total_limit=1, **SAVING | settings)
        args.output_dir = str(folder)
        return job.trainer(args=args)

    trainer = trainer_on(job.folder / "output")
    save_rng_state = trainer._save_rng_state
    trainer._save_rng_state = lambda folder: (time.sleep(0.3 * job.rank), save_rng_state(folder))
    expected = ending(trainer)
    assert [path.parent.name for path in job.folder.glob("output/**/rng_state_*")] == ["checkpoint-3"] * 2

    def node(**settings):
        trainer = trainer_on(job.own_disk / "output", save_on_each_node=True, **settings)
        trainer.args.distributed_state.local_process_index = 0
        trainer.args.save_total_limit = None
        return trainer

    ending(node())
    if job.rank == 1:  # killed before its node had put the last checkpoint in place
        shutil.rmtree(job.own_disk / "output/checkpoint-3")
    torch.testing.assert_close(ending(node(), resume=True), expected, rtol=0, atol=1e-6)


if __name__ == "__main__":
    engine, folder, *names = sys.argv[1:]
    assert set(names) <= set(SCENARIOS)
    worker.main(engine, "cpu", folder, *names)
