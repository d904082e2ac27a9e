"""The order in which pairs are read, where it differs from Trainer's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader


def order_by_prompt(dataset: Dataset) -> list[int]:
    """Row numbers, with the pairs of each prompt next to each other."""
    batches = dataset.select_columns("prompt_ids").with_format("numpy").iter(batch_size=1000)
    digests = (xxhash.xxh3_64_intdigest(ids.tobytes()) for batch in batches for ids in batch["prompt_ids"])
    return np.fromiter(digests, np.uint64).argsort(kind="stable").tolist()


def stream_loader(
    dataset: IterableDataset, batch_size: int, collator: Callable, accelerator: Accelerator, args: Any
) -> DataLoader:
    """This rank's part of a stream, each pair once. accelerate would even out the ranks with unmarked repeats."""
    loader = DataLoader(
        split_dataset_by_node(dataset, accelerator.process_index, accelerator.num_processes),
        batch_size,
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        prefetch_factor=args.dataloader_prefetch_factor,
    )
    return prepare_data_loader(loader, accelerator.device, 1, 0, put_on_device=True, dispatch_batches=False)


class Relay:
    """A data loader whose batches go through `relay`. Trainer and callbacks read its length and attributes."""

    def __init__(self, loader: Any, relay: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self.loader = loader
        self.relay = relay

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __iter__(self) -> Iterator[Any]:
        return self.relay(iter(self.loader))

    def __len__(self) -> int:
        return len(self.loader)
