import random

import numpy as np
import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from tests.tiny import tiny_model
from trl_klsts.scoring.rows import Row, pad_rows, unpad_rows
from trl_klsts.scoring.scorer import Scorer
from trl_klsts.scoring.trie import Trie


def random_rows(seed):
    """Two letters and short lengths give duplicates, rows that are prefixes of others, and empty completions."""
    rng = random.Random(seed)
    lengths = [rng.randint(1, 9) for _ in range(rng.randint(1, 8))] + [2]
    return [Row(np.array(rng.choices([3, 259], k=n), dtype=np.int32), rng.randint(0, n)) for n in lengths]


@pytest.mark.parametrize("seed", range(25))
def test_random_rows_score_as_they_do_padded(seed):
    rows, model = random_rows(seed), tiny_model("mistral", sliding_window=4)
    add_fused_lm_head(model)
    batch = pad_rows(rows, 0)
    packed, padded = (Scorer(model, packs, 0).score(model, batch, rows).log_probs for packs in (True, False))
    torch.testing.assert_close(packed, padded)
    prefixes = {row.tokens[:end].tobytes() for row in rows for end in range(1, max(len(row.tokens), 2))}
    assert len(Trie(rows).tokens) == len(prefixes)
    assert [(r.tokens.tolist(), r.start) for r in unpad_rows(**batch)] == [(r.tokens.tolist(), r.start) for r in rows]


def test_a_batch_with_no_completion_tokens_scores_zero():
    rows, model = [Row(np.array([4, 5, 6], dtype=np.int32), 3)] * 2, tiny_model()
    add_fused_lm_head(model)
    assert Scorer(model, True, 0).score(model, pad_rows(rows, 0), rows).log_probs.tolist() == [[0, 0]] * 2


def test_left_padding_and_gaps_are_not_taken_for_rows():
    ids = torch.tensor([[4, 5, 6, 7]])
    assert unpad_rows(ids, torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]])) is None
    assert unpad_rows(ids, torch.ones_like(ids), torch.tensor([[0, 1, 0, 1]])) is None
