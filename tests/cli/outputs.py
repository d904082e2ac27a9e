"""What a finished run left in its folder."""

import json
from pathlib import Path


def history(folder="out"):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def losses(folder="out"):
    return [entry["loss"] for entry in history(folder) if "loss" in entry]
