"""Sequences held on the host without padding, and their place in a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Row(NamedTuple):
    """A prompt and its completion, which begins at `start`."""

    tokens: np.ndarray
    start: int

    @property
    def scored(self) -> slice:
        """Where, among a row's T−1 predictions, its completion's are. Nothing predicts a row's first token."""
        return slice(max(self.start, 1) - 1, len(self.tokens) - 1)


# Run by a rank with nothing to score, so that it makes the same collective calls as the others.
FILLER = Row(np.zeros(2, dtype=np.int32), 1)


def pad_rows(rows: Sequence[Row], pad_token_id: int, multiple: int | None = None) -> dict[str, Tensor]:
    """The batch that TRL's collator makes of these rows."""
    lengths = np.array([len(row.tokens) for row in rows])
    width = lengths.max() + -lengths.max() % (multiple or 1)
    present = np.arange(width) < lengths[:, None]
    input_ids = np.full(present.shape, pad_token_id, dtype=np.int64)
    input_ids[present] = np.concatenate([row.tokens for row in rows])
    completion = present & (np.arange(width) >= np.array([row.start for row in rows])[:, None])
    return {
        "input_ids": torch.from_numpy(input_ids),
        "attention_mask": torch.from_numpy(present).long(),
        "completion_mask": torch.from_numpy(completion).long(),
    }


def unpad_rows(input_ids: Tensor, attention_mask: Tensor, completion_mask: Tensor) -> list[Row] | None:
    """The inverse of `pad_rows`, or None if the masks are not those of right-padded prompts and completions."""
    if not input_ids.shape == attention_mask.shape == completion_mask.shape:
        return None
    ids, present, completion = torch.stack([input_ids, attention_mask, completion_mask]).cpu().numpy()
    lengths, positions = present.sum(1, keepdims=True), np.arange(ids.shape[1])
    starts = lengths - completion.sum(1, keepdims=True)
    expected = positions < lengths
    if lengths.min() < 1 or (present != expected).any() or (completion != expected & (positions >= starts)).any():
        return None
    return [
        Row(tokens[: int(length)].astype(np.int32), int(start))
        for tokens, length, start in zip(ids, lengths[:, 0], starts[:, 0], strict=True)
    ]


def spread(values: Tensor, rows: Sequence[Row], width: int) -> Tensor:
    """The rows' scores, given end to end, in a (rows, width) tensor that is 0 where nothing is scored."""
    places = np.concatenate([index * width + np.r_[row.scored] for index, row in enumerate(rows)])
    flat = values.new_zeros(len(rows) * width).index_copy(0, to_device(places, values.device), values)
    return flat.view(len(rows), width)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    # A blocking copy to a GPU would first wait for all the work queued there.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
