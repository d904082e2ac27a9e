import math

import pytest

from tests.cli.outputs import history

PANDALM = """
dataset_columns: {prompt: [instruction, input], chosen: response1, rejected: response2}
label_column: [annotator1, annotator2, annotator3]
label_mapping: {1: chosen, 2: rejected, 0: tie}
loss_type: pppo
max_length: 400
"""


def test_pandalm_trains_from_a_recipe_with_its_ties(cli, recipe, tiny_run, shared):
    result = cli("train", recipe(PANDALM), *tiny_run, "--dataset_name", shared / "data" / "pandalm_testset-v1.json")
    assert result.code == 0, result.err
    assert "999 pairs read" in result.notices
    first = history()[0]
    share = first["ties/predicted"]
    assert 0.08 < share < 0.14
    assert first["loss"] == pytest.approx(
        -math.log((1 + share) / 2) + (1 - first["ties/observed"]) * math.log((1 + share) / (1 - share)) / 2
    )
