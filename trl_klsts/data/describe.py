"""The longer look at a data set that `trl-klsts check` prints."""

from typing import Any

import numpy as np

from .audit import Audit
from .chat_template import tokenizer_of
from .reader import Rows
from .settings import PairSettings
from .truncation import Limits

_PERCENTILES = (50, 90, 95, 99, 100)
_LENGTH_STEP = 64
_SHOWN_CHARACTERS = 600


def describe_pairs(prepared: Rows, audit: Audit, tokenizer: Any, settings: PairSettings) -> str:
    """Length percentiles, a suggested `max_length`, and the first pair as the model sees it."""
    return "\n".join([*_lengths(audit, settings), "", *_example(prepared, tokenizer_of(tokenizer), settings)])


def _lengths(audit: Audit, settings: PairSettings) -> list[str]:
    prompt, chosen, rejected = audit.lengths.T
    answer = np.maximum(chosen, rejected)
    lines = [
        f"{'Tokens before truncation':<26}" + "".join(f"{head:>9}" for head in ("50%", "90%", "95%", "99%", "max"))
    ]
    rows = {"prompt": prompt, "chosen": chosen, "rejected": rejected, "prompt + longer answer": prompt + answer}
    for label, lengths in rows.items():
        percentiles = np.percentile(lengths, _PERCENTILES, method="inverted_cdf")
        lines.append(f"  {label:<24}" + "".join(f"{int(length):>9,}" for length in percentiles))

    needed = prompt.clip(0, settings.max_prompt_length) + answer.clip(0, settings.max_completion_length)
    suggested = -(-int(np.percentile(needed, 99, method="inverted_cdf")) // _LENGTH_STEP) * _LENGTH_STEP
    advice = f"Suggested max_length: {suggested}, which fits {np.mean(needed <= suggested):.1%} of the pairs."
    if settings.max_length is not None:
        advice += f" The present {settings.max_length} fits {np.mean(needed <= settings.max_length):.1%}."
    return [*lines, advice]


def _example(prepared: Rows, tokenizer: Any, settings: PairSettings) -> list[str]:
    row = next(iter(prepared))
    lines = ["The first pair as the model sees it, with the scored span between [[ and ]]:"]
    for side in ("chosen", "rejected"):
        prompt, answer = Limits.of(settings).seen(row["prompt_ids"], row[f"{side}_ids"])
        if not prompt:
            prompt, answer = answer[:1], answer[1:]  # Nothing predicts the first token.
        context = tokenizer.decode(prompt)
        # Decoded alone, an answer would lose its leading space with some tokenizers.
        whole = tokenizer.decode(prompt + answer)
        scored = whole.removeprefix(context) if whole.startswith(context) else tokenizer.decode(answer)
        lines.append(f"  {side} ({len(prompt)} + {len(answer)} tokens): {_brief(context)}[[{_brief(scored)}]]")
    if "label_shares" in row:
        lines.append("  label: {:.0%} win, {:.0%} lose, {:.0%} tie".format(*row["label_shares"]))
    return lines


def _brief(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
