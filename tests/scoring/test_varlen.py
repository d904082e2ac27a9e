"""The variable-length path, with a stand-in that follows flash attention's calling convention on the CPU."""

from itertools import pairwise

import pytest
import torch
from transformers import AttentionInterface
from trl.trainer.utils import add_fused_lm_head

from tests.scoring.test_trie import random_rows
from tests.tiny import tiny_model
from trl_klsts.scoring.rows import pad_rows
from trl_klsts.scoring.scorer import Scorer


def stand_in(aligned_at_the_end, calls):
    def attend(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, sliding_window, scaling, **options):
        calls.append(module.config._attn_implementation)
        outputs = []
        for (a, b), (c, d) in zip(pairwise(cu_seq_lens_q), pairwise(cu_seq_lens_k), strict=True):
            assert b - a <= options["max_length_q"] and d - c <= options["max_length_k"]
            age = torch.arange(b - a)[:, None] + aligned_at_the_end * ((d - c) - (b - a)) - torch.arange(d - c)
            visible = (age >= 0) & (age < (sliding_window or 10**9))
            states = query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(*states, visible, scale=scaling, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2), None

    return attend


@pytest.mark.parametrize("sound", [True, False])
def test_a_kernel_is_used_only_if_it_gives_the_right_values(monkeypatch, caplog, sound):
    name, calls = f"flash_stand_in_{sound}", []
    monkeypatch.setitem(AttentionInterface._global_mapping, name, stand_in(sound, calls))
    rows = random_rows(3) + random_rows(5)
    results = []
    for packed in (True, False):
        model = tiny_model(
            "qwen2", use_sliding_window=True, sliding_window=3, layer_types=["sliding_attention", "full_attention"]
        )
        model.activation_checkpointing_enable()
        add_fused_lm_head(model)
        model.config._attn_implementation = name if packed else "sdpa"
        scores = Scorer(model, packed, 0).score(model, pad_rows(rows, 0), rows).log_probs
        scores.sum().backward()
        results.append([scores, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    # For each of two layers: the trial, and then the forward pass and its recomputation.
    assert calls == [name] * (6 if sound else 2)
    assert ("kernel is not used" in caplog.text) != sound
