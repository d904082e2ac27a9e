import json
import math
from pathlib import Path

import pytest
from scipy.special import expit

from tests.theory.potentials import random_piecewise, tensor
from trl_klsts.objectives import build_objective

# Users keep such files, so this one is never rewritten: a new format gets a new fixture beside it.
FORMAT_1 = Path(__file__).parent / "fixtures" / "potential-format-1.json"


def load(path):
    return build_objective("phipo", potential="learned", potential_kwargs={"path": path})


def test_a_format_1_file_keeps_its_meaning_and_its_label():
    potential = load(str(FORMAT_1)).shape
    choices = potential.choice(tensor([-3, -1.25, 0, 0.25, 2, 4]))
    assert choices.tolist() == pytest.approx(expit([-4.25, -2.5, -0.25, 0.5, 2.75, 4.75]))
    assert potential.conjugate(tensor(-1)).item() == pytest.approx(math.log1p(math.exp(-2.25)))
    assert str(potential) == "learned(digest=7e69ef2ea70874f0)"


def test_the_description_follows_the_content_and_not_the_path(tmp_path):
    random_piecewise(0).save(tmp_path / "a.json")
    random_piecewise(0).save(tmp_path / "new" / "b.json")
    before = str(load(tmp_path / "a.json"))
    assert (
        before == str(load(tmp_path / "new" / "b.json")) == str(build_objective("phipo", potential=random_piecewise(0)))
    )
    random_piecewise(2).save(tmp_path / "a.json")
    assert str(load(tmp_path / "a.json")) != before
    assert {file.name for file in tmp_path.iterdir()} == {"a.json", "new"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2, "splines": []}, "format 2 and this release reads up to 1"),
        ({"format": "1"}, "`format` must be a whole number"),
        ({"format": True}, "`format` must be a whole number"),
        ({"kind": "model"}, "no saved potential"),
        ({"scale": 2}, "the key 'scale'"),
        ({"margins": None}, "`margins` must be a list"),
        ({"margins": [0, 1]}, "2 `margins` but 5 `logits`"),
        ({"logits": [-3, -2, -2, 1, 2]}, "`logits` must rise strictly.*index 2"),
        ({"logits": [-3, -2, math.nan, 1, 2]}, "`logits` has nan at index 2"),
        ({"logits": [-3, -2, "0", 1, 2]}, "`logits` has '0' at index 2"),
        ({"logits": [-3, -2, 0, 1, 10**400]}, "at index 4"),
        ({"margins": [0, 1e-320, 1, 2, 3]}, "beyond the range"),
        ({"logits": [-1, 0, 1, 2, 3]}, "not eligible"),
    ],
)
def test_a_malformed_or_newer_file_is_refused(tmp_path, changes, message):
    (path := tmp_path / "bad.json").write_text(json.dumps(json.loads(FORMAT_1.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "JSON"), (b"\x80\x04K\x01.", "JSON"), (b"[" * 10**5, "JSON"), (b"[1]", "no saved"), (b" " * 2**21, "1 MiB")],
    ids=["empty", "binary", "nested", "list", "large"],
)
def test_another_kind_of_file_is_refused_by_name(tmp_path, content, message):
    (path := tmp_path / "other.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"other.json.*{message}"):
        load(path)


def test_the_path_is_required_and_must_be_a_file(tmp_path):
    with pytest.raises(ValueError, match="needs a value for: path"):
        build_objective("phipo", potential="learned")
    for path, message in [(tmp_path, "no file at"), (tmp_path / "absent", "no file at"), (3, "must name a file")]:
        with pytest.raises(ValueError, match=message):
            load(path)
