"""The objective's section in a saved model's card."""

import re
from pathlib import Path

_START, _END = "<!-- trl_klsts objective -->", "<!-- end of trl_klsts objective -->"


def record_objective(folder: str | Path, description: str) -> None:
    """Add the section to the card in `folder`, or replace the one that is there."""
    card = Path(folder, "README.md")
    text = card.read_text(encoding="utf-8") if card.exists() else ""
    text = re.sub(f"^{_START}$.*?^{_END}$", "", text, flags=re.DOTALL | re.MULTILINE).rstrip()
    # On one indented line, names that the user chose stay text.
    section = f"## Training objective\n\nTrained with trl_klsts on:\n\n    {' '.join(description.split())}"
    card.write_text(f"{text}\n\n{_START}\n{section}\n\n{_END}\n".lstrip(), encoding="utf-8")
