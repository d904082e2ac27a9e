"""`trl-klsts losses`."""

from ..objectives import catalogue


def run(words: list[str]) -> int:
    if words:
        raise ValueError(f"This command takes no arguments, not {' '.join(words)}.")
    sections = []
    for field, formulas in catalogue().items():
        width = max(map(len, formulas), default=0)
        sections.append("\n".join([f"{field}:", *(f"  {name:<{width}}  {text}" for name, text in formulas.items())]))
    print("\n\n".join([*sections, "`loss_type` also takes every loss of TRL's DPOTrainer, such as sigmoid and ipo."]))
    return 0
