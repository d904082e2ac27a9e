"""SmolLM2-135M-Instruct on real data, through the command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from peft import AutoPeftModelForCausalLM

from trl_klsts.cli import main

pytestmark = pytest.mark.slow
SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "use_peft": True,
    "learning_rate": 5e-4,
    "max_length": 128,
    "per_device_train_batch_size": 4,
    "bf16": False,
    "report_to": "none",
}


def losses(command, folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(SETTINGS | settings | {"output_dir": str(folder)}))
    command(["--config", str(folder / "recipe.yaml")])
    state = max(folder.glob("**/trainer_state.json"), key=lambda path: path.stat().st_mtime)
    return [entry["loss"] for entry in json.loads(state.read_text())["log_history"] if "loss" in entry]


def ours(arguments):
    assert not main(["train", *arguments])


def stock(arguments):
    subprocess.run([sys.executable, "-m", "trl.scripts.dpo", *arguments], check=True)


@pytest.mark.parametrize(
    "objective",
    [
        {"loss_type": "pppo", "choice_loss": "matsushita"},
        {"loss_type": "pmpo", "surrogate": "savage"},
        {"loss_type": "phipo", "potential": "tsallis"},
        {"loss_type": "simpo"},
    ],
    ids=lambda objective: objective["loss_type"],
)
def test_the_loss_falls_on_hh_rlhf(tmp_path, shared, objective):
    data = {
        "dataset_mixer": {str(shared / "data" / "hh_harmless_base_test.jsonl.gz"): 0.015},
        "dataset_splits": ["train"],
    }
    by_epoch = losses(ours, tmp_path, num_train_epochs=3, logging_strategy="epoch", **data, **objective)
    print(objective, by_epoch)
    assert by_epoch[0] > by_epoch[1] > by_epoch[2]


def test_sigmoid_follows_stock_trl_on_hh_rlhf(tmp_path, shared):
    file = str(shared / "data" / "hh_harmless_base_test.jsonl.gz")
    short = {"max_steps": 8, "logging_steps": 1}
    expected = losses(stock, tmp_path / "stock", datasets=[{"path": "json", "data_files": file}], **short)
    found = losses(ours, tmp_path / "ours", dataset_name=file, **short)
    print(expected, found)
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_demo_learns_and_its_adapter_loads_in_plain_peft(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(Path(__file__).parents[1])
    ours(["--config", "recipes/demo.yaml", "--output_dir", str(tmp_path)])
    before, after = map(float, re.search(r"accuracy: ([\d.]+)% before training, ([\d.]+)%", caplog.text).groups())
    assert before < 60 < 90 < after
    adapter = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert all(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)
