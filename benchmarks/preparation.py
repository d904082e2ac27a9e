"""Time and peak memory of data preparation: stock TRL against trl-klsts, on the same synthetic pairs.

    python benchmarks/preparation.py
    python benchmarks/preparation.py --pairs 1000000 --lengths short --shapes plain --without_stock

Each side runs in a fresh process, on rows that are already in an Arrow file, with a cold cache. Our time includes the
audit. Memory is the peak of the process's own (anonymous) memory above its level before preparing; it needs Linux.
"""

import argparse
import hashlib
import json
import multiprocessing
import random
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from transformers import AutoTokenizer

from trl_klsts.data import DataSettings, load_pairs, prepare_pairs

# Mean words in a prompt and in an answer. "typical" has about HH-RLHF's token counts.
LENGTHS = {"short": (12, 8), "typical": (100, 45)}


@dataclass(kw_only=True)
class Settings(DataSettings):
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    dataset_num_proc: int | None = None


def synthetic_rows(count: int, shape: str, lengths: str, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Distinct prompts of the tokenizer's own words, drawn by Zipf's law as in real text."""
    rng = random.Random(0)
    tokens = tokenizer.batch_decode([[index] for index in range(min(len(tokenizer), 20_000))])
    words = [token.strip() for token in tokens if re.fullmatch(" [a-z]{2,}", token)] or ["red", "cat", "sits"]
    pool = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=1_000_000)

    def text(mean: int) -> str:
        start = rng.randrange(len(pool) - 2 * mean)
        return " ".join(pool[start : start + rng.randint(1, 2 * mean)])

    prompt_words, answer_words = LENGTHS[lengths]
    for index in range(count):
        prompt, chosen, rejected = f"{index}. {text(prompt_words)}?", f"{text(answer_words)}.", f"{text(answer_words)}!"
        if shape == "plain":
            yield {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        else:
            yield {
                "prompt": [{"role": "user", "content": prompt}],
                "chosen": [{"role": "assistant", "content": chosen}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }


def own_megabytes() -> float:
    """Memory-mapped Arrow files are left out: the system reclaims their pages whenever it likes."""
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else float("nan")


def token_digest(prepared: datasets.Dataset) -> str:
    digest = hashlib.sha256()
    for table in prepared.with_format("arrow").iter(1000):
        for name in ("prompt_ids", "chosen_ids", "rejected_ids"):
            for numbers in (pc.list_value_length(table[name]), pc.list_flatten(table[name])):
                digest.update(numbers.cast(pa.int64()).to_numpy().tobytes())
    return digest.hexdigest()


def measure(side: str, folder: Path, tokenizer_name: str, from_file: bool) -> tuple[float, float, str]:
    """Seconds, megabytes and a hash of the tokens."""
    from accelerate import PartialState
    from trl import DPOTrainer

    PartialState(cpu=True)
    datasets.disable_progress_bars()
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    before = peak = own_megabytes()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    rows = load_pairs(folder / "pairs.jsonl") if from_file else datasets.load_from_disk(folder / "arrow")
    if side == "stock":
        trainer = SimpleNamespace(_tokenizer=tokenizer)
        prepared = DPOTrainer._prepare_dataset(trainer, rows, tokenizer, Settings(), "train")
    else:
        prepared, _ = prepare_pairs(rows, tokenizer, Settings(), "train")
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(peak, own_megabytes()) - before, token_digest(prepared)


def compare(shape: str, lengths: str, args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "pairs.jsonl").open("w") as file:
            rows = synthetic_rows(args.pairs, shape, lengths, AutoTokenizer.from_pretrained(args.tokenizer))
            file.writelines(json.dumps(row) + "\n" for row in rows)
        if not args.from_file:
            loaded = datasets.Dataset.from_json(str(folder / "pairs.jsonl"), cache_dir=str(folder / "source"))
            loaded.save_to_disk(folder / "arrow")
        results = {}
        for side in ["ours"] if args.without_stock or args.from_file else ["stock", "ours"]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[side] = process.submit(measure, side, folder, args.tokenizer, args.from_file).result()
    line = f"{args.pairs:,} {lengths} {shape} pairs: "
    line += "; ".join(f"{side} {seconds:.2f} s, {memory:.0f} MB" for side, (seconds, memory, _) in results.items())
    if "stock" in results:
        (stock_seconds, _, stock_tokens), (seconds, _, tokens) = results.values()
        line += f"; {stock_seconds / seconds:.1f}x; tokens {'identical' if tokens == stock_tokens else 'DIFFER'}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", choices=["plain", "chat"], default=["plain", "chat"])
    parser.add_argument("--lengths", nargs="+", choices=list(LENGTHS), default=list(LENGTHS))
    parser.add_argument("--without_stock", action="store_true", help="time trl-klsts alone")
    parser.add_argument("--from_file", action="store_true", help="time trl-klsts alone, reading JSON Lines included")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    for lengths in args.lengths:
        for shape in args.shapes:
            print(compare(shape, lengths, args), flush=True)


if __name__ == "__main__":
    main()
