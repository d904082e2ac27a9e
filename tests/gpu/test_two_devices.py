"""Two GPUs: as ranks over NCCL, and as the two halves of one model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.distributed.agreement import assert_agree
from tests.distributed.job import Job
from tests.distributed.launching import ENGINES, results_on_ranks
from tests.distributed.scenarios import SCENARIOS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")]


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory):
    results = results_on_ranks("torchrun", 1, tmp_path_factory.mktemp("one"), list(SCENARIOS), "cuda")
    return {name: found for name, (found,) in results.items()}


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_what_one_gives(engine, on_one_gpu, tmp_path):
    for name, by_rank in results_on_ranks(engine, 2, tmp_path, list(SCENARIOS), "cuda").items():
        for found in by_rank:
            assert_agree(found, on_one_gpu[name], where=name)


def test_a_model_split_by_a_device_map_learns_as_a_whole_one(tmp_path):
    on_second = ("model.layers.1", "model.norm", "lm_head")
    halves = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0) | dict.fromkeys(
        on_second, 1
    )
    job = Job(tmp_path / "split", use_cpu=False)
    model = AutoModelForCausalLM.from_pretrained(job.saved_model(), device_map=halves)
    found = job.train(job.trainer(model))
    whole = Job(tmp_path / "whole")
    assert_agree(found, whole.train(whole.trainer()), tolerance=1e-4)
