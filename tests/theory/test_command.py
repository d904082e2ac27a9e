import json
import subprocess
import sys

import pytest

from trl_klsts.cli import main


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def inspected(capsys, *words):
    assert main(["inspect", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_help_imports_no_torch():
    code = "import sys, trl_klsts.cli as c\ntry: c.main(['inspect', '--help'])\nfinally: print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--plot" in output and output.endswith("False\n")


def test_a_recipe_with_a_function_that_training_refuses(tmp_path, capsys):
    (tmp_path / "cubic_loss.py").write_text("print('loading')\ndef cubic(p, k=3):\n    return (1 - p) ** k\n")
    (tmp_path / "recipe.yaml").write_text("model_name_or_path: absent\nchoice_loss: cubic_loss.cubic\nbeta: 0.3\n")
    [report] = inspected(capsys, "recipe.yaml")
    assert report["verdicts"]["proper"]["holds"] is False and "not proper" in report["refusal"]
    assert "cubic_loss.cubic(k=3)" in report["objective"] and "beta=0.3" in report["objective"]
    [report] = inspected(capsys, "recipe.yaml", "--choice_loss_kwargs", '{"k": 2}')
    assert report["verdicts"]["proper"]["holds"] is True and report["refusal"] is None


def test_each_loss_of_a_mix_gets_its_own_fields(capsys):
    first, second = inspected(capsys, "--loss_type", "pmpo", "sft", "sigmoid", "--surrogate", "savage")
    assert (first["verdicts"]["convex"]["holds"], second["verdicts"]["convex"]["holds"]) == (False, True)


def test_older_keys_and_margin_columns(capsys):
    [report] = inspected(capsys, "--gamma_beta_ratio", "0.3", "--beta", "10")
    assert report["objective"].startswith("simpo") and "margin=3" in report["objective"]
    [report] = inspected(capsys, "--loss_type", "simpo", "--margin_column", "gap")
    assert "margin" not in report["objective"]


def test_text_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["inspect", "--loss_type", "orpo", "--plot", "orpo.png"]) == 0
    output = capsys.readouterr().out
    assert "strictly proper  yes" in output and "NLL term" in output
    assert (tmp_path / "orpo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--loss_type ipo", "computed by TRL"),
        ("--loss_type pmp", "Did you mean 'pmpo'"),
        ("--surrogate savage", "does not read it"),
        ("--plot", "one file name"),
        ("--potentail square", "potential"),
    ],
)
def test_errors(capsys, words, message):
    assert main(["inspect", *words.split()]) == 2
    assert message in capsys.readouterr().err
