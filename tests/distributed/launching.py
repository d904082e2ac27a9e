"""Starting real ranks on this machine."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).parents[2]
ACCELERATE_OPTIONS = {
    "ddp": "--multi_gpu",
    "fsdp2": "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
    "--fsdp_reshard_after_forward true --fsdp_state_dict_type FULL_STATE_DICT",
    "zero2": "--use_deepspeed --zero_stage 2",
    "zero3": "--use_deepspeed --deepspeed_config_file tests/distributed/zero3.json --zero3_init_flag true",
}
ENGINES = [*ACCELERATE_OPTIONS, "torchrun"]
_TIMEOUT_SECONDS = 600


def launch(engine, ranks, *words, device="cpu"):
    """Run `python -m *words` on each rank, and return what they printed."""
    if engine.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    if engine == "torchrun":
        launcher = f"torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {port}"
    else:
        launcher = (
            f"accelerate.commands.launch {ACCELERATE_OPTIONS[engine]} --num_processes {ranks} "
            f"--main_process_ip 127.0.0.1 --main_process_port {port}"
        )
    loopback = socket.if_indextoname(1)
    environment = {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    process = subprocess.Popen(
        [sys.executable, "-m", *launcher.split(), "-m", *map(str, words)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        printed = process.communicate(timeout=_TIMEOUT_SECONDS)[0]
    except subprocess.TimeoutExpired:
        for started in [*psutil.Process(process.pid).children(recursive=True), process]:
            started.kill()
        printed = process.communicate()[0] + "\nThe ranks hung."
    assert process.returncode == 0, printed[-6000:]
    return printed


def results_on_ranks(engine, ranks, folder, names, device="cpu"):
    """For each scenario in `names`, what each rank found."""
    launch(engine, ranks, "tests.distributed.worker", engine, device, folder, *names, device=device)
    return {name: [torch.load(folder / name / f"rank{rank}.pt") for rank in range(ranks)] for name in names}
