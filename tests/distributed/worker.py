"""One rank: `python -m tests.distributed.worker ENGINE DEVICE FOLDER SCENARIO...`."""

import faulthandler
import gc
import os
import sys
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType
from transformers import training_args

from tests.distributed.job import Job
from tests.distributed.scenarios import SCENARIOS

_SECONDS_A_SCENARIO = 100


def allow_sharding_on_cpu(engine):
    """accelerate starts FSDP and DeepSpeed only from its multi-GPU mode, so that mode is given gloo and the CPU."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    training_args.is_torch_bf16_gpu_available = lambda: True
    if engine.startswith("zero"):
        import deepspeed

        # Its shared-memory collectives would have to be compiled first. Without them it uses gloo's.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def main(engine, device, folder, *names):
    shards_on_cpu = device == "cpu" and engine not in ("ddp", "torchrun")
    if shards_on_cpu:
        allow_sharding_on_cpu(engine)
    gc.freeze()  # Trainer collects garbage several times a run, which takes longer than the run.
    for name in names:
        print(f"Scenario {name}", flush=True)
        faulthandler.dump_traceback_later(_SECONDS_A_SCENARIO, exit=True)
        job = Job(Path(folder, name), engine, use_cpu=device == "cpu" and not shards_on_cpu)
        torch.save(SCENARIOS[name](job), job.folder / f"rank{job.rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
