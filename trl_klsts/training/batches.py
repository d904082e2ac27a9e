"""Between TRL's padded batches and lists of pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..scoring.rows import Row, pad_rows, unpad_rows

_TOKEN_KEYS = ("input_ids", "attention_mask", "completion_mask")
# The prepared column behind each setting. These hold one value a pair, and never go to the model.
COLUMN_OF_SETTING = {"label_column": "label_shares", "margin_column": "pair_margin", "weight_column": "pair_weight"}
INDEX_COLUMN = "trl_klsts_row"
PAIR_KEYS = (*COLUMN_OF_SETTING.values(), INDEX_COLUMN)
_NOT_FOR_THE_MODEL = (*PAIR_KEYS, "ref_chosen_logps", "ref_rejected_logps")


class Pair(NamedTuple):
    chosen: Row
    rejected: Row
    columns: dict[str, Any]


def pair_count(batch: Mapping[str, Any]) -> int:
    return len(batch["input_ids"]) // 2


def model_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _NOT_FOR_THE_MODEL}


def rows_of(pairs: Sequence[Pair]) -> list[Row]:
    return [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]


def read_pairs(batch: Mapping[str, Any]) -> list[Pair] | None:
    """None if the batch holds more than right-padded text, such as images or a collator's own keys."""
    if set(model_inputs(batch)) != set(_TOKEN_KEYS) or not (rows := unpad_rows(*(batch[key] for key in _TOKEN_KEYS))):
        return None
    columns = {key: batch[key].tolist() for key in PAIR_KEYS if key in batch}
    count = len(rows) // 2
    return [Pair(rows[i], rows[count + i], {key: values[i] for key, values in columns.items()}) for i in range(count)]


def collate(pairs: Sequence[Pair], pad_token_id: int) -> dict[str, Tensor]:
    return pad_rows(rows_of(pairs), pad_token_id) | _stack([pair.columns for pair in pairs], list(pairs[0].columns))


@dataclass
class CollatorWithColumns:
    """Adds the per-pair `columns` to what another collator makes."""

    collator: Callable[[list[dict[str, Any]]], Any]
    columns: list[str]
    allows_ties: bool

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        values = _stack(examples, [column for column in self.columns if column in examples[0]])
        if not self.allows_ties and "label_shares" in values and values["label_shares"][:, 2].any():
            raise ValueError(
                "A pair is labelled a tie, but the training set showed none when the run began, so the objective "
                "has no tie model. Set `tie_threshold`, with a `loss_type` such as pppo or phipo."
            )
        return {**self.collator(examples), **values}


def _stack(examples: Sequence[Mapping[str, Any]], keys: list[str]) -> dict[str, Tensor]:
    return {key: torch.stack([torch.as_tensor(example[key]) for example in examples]) for key in keys}
