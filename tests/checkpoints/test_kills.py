"""Real SIGKILLs at seeded points, most of them within a save or a rotation."""

import multiprocessing
import random
import signal

import pytest
import torch

from tests.checkpoints.killing import RUNS, run

pytestmark = pytest.mark.slow
KILLS_PER_RUN = 10


def exit_code_of(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([run.__module__])
    process = context.Process(target=run, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, name):
    assert exit_code_of(name, tmp_path / "whole") == 0
    expected, events = torch.load(tmp_path / "whole/result.pt")
    rng, within_a_save = random.Random(name), 0
    for point in range(KILLS_PER_RUN):
        folder = tmp_path / str(point)
        fatal_event = 1 + int((point + rng.random()) * events / KILLS_PER_RUN)
        assert (
            exit_code_of(name, folder, fatal_event, rng.choice([0, 0, 0.002, 0.03]) * rng.random()) == -signal.SIGKILL
        )
        within_a_save += (folder / "_saving").exists()
        assert point < KILLS_PER_RUN / 2 or any(folder.glob("**/checkpoint-*/trainer_state.json"))
        assert exit_code_of(name, folder) == 0
        torch.testing.assert_close(torch.load(folder / "result.pt")[0], expected, rtol=0, atol=1e-6)
    print(f"{name}: {within_a_save} of {KILLS_PER_RUN} kills came within a save or a rotation")
    assert within_a_save
