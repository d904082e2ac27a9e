"""What an example must leave behind."""

import json
import math
from pathlib import Path

from safetensors.torch import load_file

from tests.cli.outputs import history
from tests.tiny import tiny_model


def assert_weights_moved(folder):
    if (adapter := Path(folder, "adapter_model.safetensors")).exists():
        assert {bool(weight.any()) for name, weight in load_file(adapter).items() if "lora_B" in name} == {True}
    else:
        saved, start = load_file(Path(folder, "model.safetensors")), tiny_model().state_dict()
        assert saved.keys() == start.keys()
        assert 0 < max((saved[name] - start[name]).abs().max() for name in start) < 0.5


def assert_trained(folder):
    assert_weights_moved(folder)
    (loss,) = (entry["train_loss"] for entry in history(folder) if "train_loss" in entry)
    assert math.isfinite(loss)


def trained_results(folder):
    """The results of a saved comparison by name, without the untrained model's."""
    assert Path(folder, "report.html").stat().st_size
    report = json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))
    results = {result["name"]: result for result in report["results"] if result["group"]}
    for result in results.values():
        for run in result["runs"]:
            assert run["error"] is None
            assert_weights_moved(run["folder"])
    return results
