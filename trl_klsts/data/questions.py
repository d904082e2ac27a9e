"""Which pairs may be on one question, where nothing marks the end of their prompts.

Such a prompt is a question and then whatever both answers open with. So text that several prompts begin with is either
a template, which many questions follow, or it may hold a whole question. Pairs are told apart only by the character
after a template.
"""

import re
from bisect import bisect
from collections.abc import Collection, Iterable
from itertools import groupby
from operator import itemgetter

from .pair import text_key
from .prefixes import common_length

QUESTION_MARKS = ("?", "？")
# The answers to one question open in a few ways. Text that goes on in more ways than this is a template.
MOST_OPENINGS = 20
# Only in ASCII, as other scripts can write a whole question without a space.
_PART_OF_A_WORD = re.compile(r"\w*", re.ASCII)


class Questions:
    """With `most_openings` at 1, prompts stay together only if one continues another or they share a question mark."""

    def __init__(self, prompts: Iterable[str], most_openings: int = MOST_OPENINGS) -> None:
        templates = []
        distinct = sorted(set(prompts) - {""})
        pending = [distinct] if distinct else []
        while pending:
            alike = pending.pop()
            shared = alike[0][: common_length(alike[0], alike[-1])]
            if shared == alike[0] or any(mark in shared for mark in QUESTION_MARKS):
                continue
            if len(alike) > most_openings or _PART_OF_A_WORD.fullmatch(shared):
                templates.append(shared)
                pending += [list(branch) for _, branch in groupby(alike, itemgetter(len(shared)))]
        self._templates = sorted(templates)

    def group_of(self, prompt: str) -> str:
        """A beginning that all prompts on this question have, also those that were not given at the start."""
        place = bisect(self._templates, prompt)
        nearest = self._templates[max(place - 1, 0) : place + 1]
        return prompt[: 1 + max((common_length(prompt, template) for template in nearest), default=0)]


def joined_keys(guessed_prompts: Collection[str]) -> dict[int, int]:
    """From the key of each prompt with no marked end, to one that the prompts on its question share."""
    # The caution of a split would join most prompts that merely begin alike.
    questions = Questions(guessed_prompts, most_openings=1)
    return {text_key(prompt): text_key(questions.group_of(prompt)) for prompt in sorted(guessed_prompts)}
