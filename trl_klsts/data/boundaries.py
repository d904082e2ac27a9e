"""Places in a prompt that no token can span, whatever follows.

The ids before such a place are the same for the prompt alone and with either answer, so they are computed once.
Each function gives one place for each prompt, as late as possible, or 0 where none is certain.
"""

import json
import re
from functools import partial
from typing import Any

_UP_TO_LAST_WORD_END = re.compile(r".*\w(?= )", re.DOTALL)
# The word patterns of Llama 3 and Qwen. As in GPT-2's, no match holds a word character and then a space.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_THE_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PATTERNS = [{"Regex": "|".join([_WORDS, digits, _THE_REST])} for digits in (r"\p{N}{1,3}", r"\p{N}")]


def last_added_tokens(tokenizer: Any, prompts: list[str], wholes: list[str]) -> list[int]:
    """The start of a token such as `<|im_start|>`, at which the backend splits a text before it does anything else."""
    added = tokenizer.added_tokens_decoder.values()
    present = [token for token in added if token.content in prompts[0] and not tokenizer.split_special_tokens]
    for token in sorted(present, key=lambda token: -prompts[0].rfind(token.content)):
        mark = token.content
        starts = tuple(mark[:length] for length in range(1, len(mark)))
        can_overlap = any((mark in t.content and t.content != mark) or t.content.endswith(starts) for t in added)
        if not (token.normalized or token.single_word or can_overlap) and mark == mark.strip():
            return list(map(partial(_last_shared, mark), prompts, wholes[::2], wholes[1::2]))
    return [0] * len(prompts)


def _last_shared(mark: str, prompt: str, with_chosen: str, with_rejected: str) -> int:
    head, found, _ = prompt.rpartition(mark)
    # A template may render a prompt differently once an answer follows.
    return len(head) if with_chosen.startswith(head + found) and with_rejected.startswith(head + found) else 0


def last_word_ends(tokenizer: Any, prompts: list[str]) -> list[int]:
    """The space after a word, for byte-level tokenizers that split into words before they merge."""
    if not _splits_after_words(tokenizer):
        return [0] * len(prompts)
    return [match.end() if (match := _UP_TO_LAST_WORD_END.match(prompt)) else 0 for prompt in prompts]


def _splits_after_words(tokenizer: Any) -> bool:
    backend = tokenizer.backend_tokenizer
    normalizers, splitters = _steps(backend.normalizer, "normalizers"), _steps(backend.pre_tokenizer, "pretokenizers")
    if any(step["type"] != "NFC" for step in normalizers) or not splitters or splitters[-1]["type"] != "ByteLevel":
        return False
    patterns = [step.get("pattern") for step in splitters[:-1] if step["type"] != "Digits"]
    isolates = all(step.get("behavior", "Isolated") == "Isolated" for step in splitters)
    added = (token.content + " " * token.rstrip for token in tokenizer.added_tokens_decoder.values())
    bare, wrapped = (backend.encode("a", add_special_tokens=flag).ids for flag in (False, True))
    return (
        bool(patterns or splitters[-1]["use_regex"])
        and isolates
        and all(pattern in _WORD_PATTERNS for pattern in patterns)
        and not any(map(_UP_TO_LAST_WORD_END.match, added))
        and wrapped[-len(bare) :] == bare  # Nothing is appended to a text's own ids.
    )


def _steps(component: Any, sequence_key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    try:
        state = json.loads(component.__getstate__())
    except Exception:  # The backend raises a bare Exception for a step that is written in Python.
        return [{"type": "Custom"}]
    return state.get(sequence_key, [state])
