"""A training run in a process of its own, which kills itself at a chosen point."""

import gc
import os
import signal
import sys
import threading
import time

import torch

from tests.checkpoints.interrupting import SYNCED, saving_trainer
from tests.training.runs import logged, lora, weights
from trl_klsts.training import reference

RUNS = {
    "lora": {"peft_config": lora(lora_dropout=0.2), "disable_dropout": False, "reference_cache": False},
    "cache": {"loss_type": "pmpo", "length_correction": "is", "max_steps": 7},
    "sync_ref_model": SYNCED,
}
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def run(name, folder, fatal_event=None, delay=0.0):
    """Train or resume. The kill comes `delay` seconds after the run's `fatal_event`-th operation on a file."""
    os.environ["TRL_KLSTS_CACHE"] = str(folder / "cache")
    gc.freeze()
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-5)
    reference._SAVE_EVERY_SECONDS = 0  # so that kills meet the cache's writes too
    trainer = saving_trainer(folder, **{"save_steps": 1, "save_total_limit": 1} | RUNS[name])
    events = []

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        if event in _FILE_EVENTS and (event != "open" or str(folder) in str(arguments[0])):
            events.append(event)
            if len(events) == fatal_event:
                threading.Timer(delay, kill).start() if delay else kill()

    resume = any(folder.glob("checkpoint-*"))
    sys.addaudithook(count)
    trainer.train(resume_from_checkpoint=resume)
    if fatal_event:
        time.sleep(10)
    result = {"weights": weights(trainer), "losses": logged(trainer), "tokens": logged(trainer, "num_tokens")[-1]}
    torch.save((result, len(events)), folder / "result.pt")
