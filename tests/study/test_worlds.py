"""The study's ground truth is what it claims to be."""

import pytest
import torch

from benchmarks.study.judge import Judge
from benchmarks.study.worlds import END, LONGEST, Worlds, at_divergence, divergence, sample


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("averaged", [False, True])
def test_quality_is_standardised_and_unrelated_to_length(averaged, generator):
    worlds = Worlds.draw(3, averaged, generator)
    answers = sample(worlds.reference, 20_000, generator)
    for quality, lengths in zip(worlds.quality(answers), answers.lengths, strict=True):
        assert quality.mean() == pytest.approx(0, abs=0.03)
        assert quality.std() == pytest.approx(1, abs=0.06)
        assert torch.corrcoef(torch.stack([quality, lengths]))[0, 1] == pytest.approx(0, abs=0.04)


def test_answers_end_once_and_are_drawn_as_often_as_their_scores_say(generator):
    worlds = Worlds.draw(1, False, generator)
    answers = sample(worlds.reference, 50_000, generator)
    ends = (answers.cells % worlds.reference.shape[-1] == END) & answers.mask
    assert ((ends.sum(-1) == 1) | (answers.lengths == LONGEST)).all()
    short = answers.lengths == 2
    _, which, counts = answers.cells[short][:, 0].unique(return_inverse=True, return_counts=True)
    scored = answers.log_probs(worlds.reference).sum(-1)[short].exp()
    assert (counts[which] / 50_000 - scored).abs().max() < 0.003


def test_the_exact_divergence_agrees_with_sampling_and_can_be_set(generator):
    reference = Worlds.draw(3, False, generator).reference
    policy = at_divergence(reference + torch.randn(reference.shape, generator=generator), reference, 0.7)
    answers = sample(policy, 20_000, generator)
    sampled = (answers.log_probs(policy) - answers.log_probs(reference)).sum(-1).mean(-1)
    assert divergence(policy, reference).tolist() == pytest.approx([0.7] * 3, abs=1e-3)
    assert sampled.tolist() == pytest.approx([0.7] * 3, abs=0.04)


def test_each_fault_of_the_judge_has_its_stated_size(generator):
    worlds = Worlds.draw(2, False, generator)
    pairs = worlds.pairs(10_000, generator)

    def labels(**faults):
        return Judge(**faults).label(worlds, pairs, torch.Generator().manual_seed(1))

    def longer_wins(shares):
        longer = (pairs.lengths[0] - pairs.lengths[1]).sign()
        return (longer * (shares[..., 0] - shares[..., 1]) > 0).sum() / longer.count_nonzero()

    assert (labels(flips=0.3) != labels())[..., 0].float().mean() == pytest.approx(0.3, abs=0.015)
    assert labels(ties=0.3)[..., 2].mean() == pytest.approx(0.3, abs=0.001)
    assert labels(ties=0.3, flips=0.1).sum(-1).eq(1).all()
    assert longer_wins(labels()) == pytest.approx(0.5, abs=0.02)
    assert longer_wins(labels(length_bias=0.15)) > 0.7
