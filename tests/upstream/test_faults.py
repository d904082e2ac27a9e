"""The known faults of `DPOTrainer` and `Trainer`, each with the tests that show that `PPPOTrainer` is free of it."""

import ast
import math

import pytest

from tests.training.runs import logged, trained
from tests.upstream.sources import ROOT

TESTS_OF_FAULT = {
    "sigmoid ignores label_smoothing": "training/test_label_smoothing_takes_effect_with_sigmoid",
    "an unknown loss_type fails at step 1": "training/test_mistakes_are_refused_when_the_config_is_built",
    "the reference is reloaded from disk": "training/test_the_default_reference_is_the_model_as_it_was_passed "
    "distributed/model_changed_in_memory",
    "cached references ignore ld_alpha and keep_end": "upstream/test_scoring_ahead_follows_ld_alpha_and_keep_end",
    "the cache changes with the learning rate": "training/test_a_sweep_reuses_the_cache_and_gets_the_same_result",
    "precomputing fails on a second rank": "distributed/scoring_ahead",
    "evaluation depends on batches and ranks": "training/test_evaluation_does_not_depend_on_batch_size "
    "distributed/stock_loss_from_disk",
    "a short micro-batch is overweighted": "training/test_every_pair_weighs_the_same_however_the_step_is_split",
    "a kill during a save breaks resuming": "checkpoints/test_a_killed_run_resumes_to_the_same_weights "
    "checkpoints/test_a_crash_before_any_move_or_deletion_leaves_a_whole_checkpoint",
    "resuming loses the synced reference and num_tokens": "checkpoints/test_resuming_reaches_the_uninterrupted_weights",
    "dropped, identical and empty pairs go uncounted": "data/test_each_fault_is_counted",
    "a null cell or mixed shapes give a bare error": "data/test_a_bad_cell_is_named "
    "data/test_conversations_in_every_shape",
    "the default config needs a GPU": "training/test_the_default_config_needs_no_gpu",
    "resuming drops weights saved under older names": "checkpoints/test_resuming_reaches_the_uninterrupted_weights",
    "a stream resumes in its first epoch": "checkpoints/test_a_stream_resumes_in_the_epoch_that_it_had_reached",
    "a finished run takes one more step": "checkpoints/test_resuming_a_finished_run_takes_no_further_step",
    "save_on_each_node writes weights on one node": "checkpoints/slow_rank_and_separate_disks",
    "the Hub token is saved and pushed": "checkpoints/test_only_whole_checkpoints_are_pushed",
}


@pytest.mark.parametrize("fault", TESTS_OF_FAULT)
def test_the_fault_still_has_its_tests(fault):
    for folder, name in (test.split("/") for test in TESTS_OF_FAULT[fault].split()):
        trees = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "tests" / folder).glob("*.py")]
        assert name in {node.name for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}


def test_scoring_ahead_follows_ld_alpha_and_keep_end(tmp_path):
    for settings in ({}, {"ld_alpha": 0.3}, {"max_length": 20, "truncation_mode": "keep_end"}):  # on one cache
        trainer = trained(tmp_path, precompute_ref_log_probs=True, max_steps=1, **settings)
        assert logged(trainer) == pytest.approx([math.log(2)])
