import os
import sys
from types import SimpleNamespace

import pytest
import yaml

from tests.tiny import tiny_pairs
from trl_klsts.cli import main


@pytest.fixture(autouse=True)
def private_process_state(tmp_path, monkeypatch):
    """Commands set variables, extend the import path and write to the working directory."""
    environment = dict(os.environ)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trl_klsts.recipes.launcher.default_config_file", str(tmp_path / "no-accelerate-config.yaml"))
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def cli(capsys, caplog):
    def run(*words):
        capsys.readouterr()
        caplog.clear()
        code = main([str(word) for word in words])
        captured = capsys.readouterr()
        return SimpleNamespace(code=code, out=captured.out, err=captured.err, notices=caplog.text)

    return run


@pytest.fixture
def recipe(tmp_path):
    def write(text, name="recipe.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def resolved(cli):
    def run(*words):
        result = cli("check", *words, "--settings_only")
        assert result.code == 0, result.err
        return yaml.safe_load(result.out)

    return run


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    tiny_pairs(24).to_json(path)
    return path


@pytest.fixture(scope="session")
def tiny_run(tiny_model_dir, pairs_file):
    """Overrides for the model, the data, the run's length and uploads."""
    return [
        *("--model_name_or_path", tiny_model_dir, "--dataset_name", str(pairs_file), "--output_dir", "out"),
        *("--max_steps", "2", "--logging_steps", "1", "--push_to_hub", "false", "--report_to", "none", "--use_cpu"),
    ]
