"""Which columns of a data set hold the parts of a pair, decided once from its first rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from .cells import Row
from .columns import ID_COLUMNS, IMAGE_COLUMNS, PROMPT_ALIASES, find_column, listed, named_columns, require_column
from .messages import decoded_messages, is_meant_as_messages
from .pair import HH_ANSWER_MARK
from .questions import QUESTION_MARKS

# Pairs that were read before data sets of different shapes were joined.
MIXED_COLUMN = "mixed_pair"
OLDER_ID_COLUMNS = ("prompt_input_ids", "chosen_input_ids", "rejected_input_ids")
# Two answers often open with the same short word, such as "The". That is no prompt.
_LONGEST_CHANCE_PREFIX = 4
# Nor is a stock opening, such as "The answer is": one of a few short phrases, each shared by many questions.
_LONGEST_STOCK_OPENING = 80
_MOST_STOCK_OPENINGS = 10
_QUESTIONS_PER_STOCK_OPENING = 10


@dataclass(frozen=True)
class Layout:
    prompt: tuple[str, ...]
    chosen: str
    rejected: str
    system: str | None = None
    template_columns: tuple[str, ...] = ()
    is_tokenised: bool = False
    prompt_is_user_turn: bool = False
    answers_repeat_prompt: bool = False
    has_images: bool = False
    # Text columns that hold messages as JSON.
    json_columns: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        names = [*self.prompt, self.chosen, self.rejected, self.system, *self.template_columns]
        return [name for name in dict.fromkeys(names) if name is not None]


def columns_of(sample: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in sample for column in row))


def find_layout(sample: list[Row], dataset_columns: dict[str, Any], source: str) -> Layout:
    encoded = [column for column in columns_of(sample) if _holds_json_messages(sample, column)]
    decoded = [row | {column: decoded_messages(row.get(column)) for column in encoded} for row in sample]
    layout = _find_parts(decoded, dataset_columns, source)
    return replace(layout, json_columns=tuple(column for column in encoded if column in layout.columns))


def _holds_json_messages(sample: list[Row], column: str) -> bool:
    # One row cannot tell: a text answer may really be a message written as JSON.
    return any(isinstance(row.get(column), str) for row in sample) and _most(
        sample, lambda row: is_meant_as_messages(row.get(column))
    )


def _find_parts(sample: list[Row], dataset_columns: dict[str, Any], source: str) -> Layout:
    columns = columns_of(sample)
    if MIXED_COLUMN in columns:
        return Layout((), MIXED_COLUMN, MIXED_COLUMN)
    named = named_columns(dataset_columns)
    # Text wins over token ids, as in TRL: ids that lie beside it may be another tokenizer's.
    if not find_column(named.get("chosen", ["chosen"])[0], columns):
        for prompt, chosen, rejected in (ID_COLUMNS, OLDER_ID_COLUMNS):
            if {prompt, chosen, rejected} <= set(columns) and not named:
                repeats = prompt in OLDER_ID_COLUMNS and _most_answers_repeat(sample, prompt, chosen, rejected)
                return Layout((prompt,), chosen, rejected, is_tokenised=True, answers_repeat_prompt=repeats)

    found = {
        part: tuple(require_column(name, columns, source, "dataset_columns") for name in names)
        for part, names in ({"chosen": ["chosen"], "rejected": ["rejected"]} | named).items()
    }
    if "prompt" not in found and (column := find_column("prompt", columns)):
        found["prompt"] = (column,)
    layout = Layout(
        prompt=found.get("prompt", ()),
        chosen=found["chosen"][0],
        rejected=found["rejected"][0],
        system=found["system"][0] if "system" in found else None,
        template_columns=tuple(name for name in ("tools", "chat_template_kwargs") if name in columns),
        prompt_is_user_turn="system" in named or isinstance(dataset_columns.get("prompt"), list),
        has_images=any(name in columns for name in IMAGE_COLUMNS),
    )
    if "prompt" not in found:
        return _with_unnamed_prompt(layout, sample, columns, source)
    if len(layout.prompt) == 1 and _most_answers_repeat(sample, layout.prompt[0], layout.chosen, layout.rejected):
        return replace(layout, answers_repeat_prompt=True)
    return layout


def _with_unnamed_prompt(layout: Layout, sample: list[Row], columns: list[str], source: str) -> Layout:
    others = [column for column in columns if column not in layout.columns]
    for names in PROMPT_ALIASES:
        if (first := find_column(names[0], others)) is None:
            continue
        if _most_answers_hold(sample, first, layout):
            return layout
        prompt = tuple(filter(None, (find_column(name, others) for name in names)))
        system = layout.system or find_column("system", others)
        return replace(layout, prompt=prompt, system=system, prompt_is_user_turn=True)

    def starts_apart(row: Row) -> bool:
        shared = _shared_text(row, layout)
        return shared is not None and len(shared) <= _LONGEST_CHANCE_PREFIX

    text_columns = [column for column in others if isinstance(sample[0].get(column), str)]
    if text_columns and (_most(sample, starts_apart) or _share_stock_openings(sample, layout, text_columns)):
        raise ValueError(
            f"There is no column 'prompt' in {source}, and its answers do not start with one. Name it in "
            f"`dataset_columns` (the other text columns are {listed(text_columns)}), or give `prompt: null` there."
        )
    return layout


def _share_stock_openings(sample: list[Row], layout: Layout, text_columns: list[str]) -> bool:
    """Whether the answers start with one of a few phrases, while an unread column varies as questions do."""

    def may_be_a_prompt(row: Row) -> bool:
        shared = _shared_text(row, layout)
        if shared is None or len(shared) > _LONGEST_STOCK_OPENING:
            return True
        return any(mark in shared for mark in (*QUESTION_MARKS, HH_ANSWER_MARK))

    def questions(column: str) -> set[str]:
        # An id or a model's name is one word, and a copy of an answer is no question.
        return {
            text
            for row in sample
            if isinstance(text := row.get(column), str)
            and (" " in text or not text.isascii())
            and not any(text in str(row.get(answer)) for answer in (layout.chosen, layout.rejected))
        }

    if _most(sample, may_be_a_prompt):
        return False
    # The last word is left out, as two answers share a part of it by chance.
    openings = {(_shared_text(row, layout) or "").rpartition(" ")[0] for row in sample if not may_be_a_prompt(row)}
    most_questions = max(len(questions(column)) for column in text_columns)
    return len(openings) <= min(_MOST_STOCK_OPENINGS, most_questions // _QUESTIONS_PER_STOCK_OPENING)


def starts_with(whole: Any, start: Any) -> bool:
    return isinstance(start, str | list) and type(whole) is type(start) and whole[: len(start)] == start


def _most(sample: list[Row], holds: Callable[[Row], bool]) -> bool:
    return 2 * sum(map(holds, sample)) > len(sample)


def _most_answers_repeat(sample: list[Row], prompt: str, chosen: str, rejected: str) -> bool:
    # One row cannot tell: a model may really have echoed its prompt.
    return _most(
        sample,
        lambda row: (
            bool(row.get(prompt)) and all(starts_with(row.get(answer), row[prompt]) for answer in (chosen, rejected))
        ),
    )


def _most_answers_hold(sample: list[Row], column: str, layout: Layout) -> bool:
    """Whether the answers are whole conversations, so that `column` is only a copy of their start."""

    def holds(row: Row) -> bool:
        answer, prompt = row.get(layout.chosen), row.get(column)
        if isinstance(answer, list):
            opening = answer[0] if answer and isinstance(answer[0], dict) else {}
            return (opening.get("role") or opening.get("from")) in ("system", "user", "human")
        shared = _shared_text(row, layout) or ""
        if len(shared) <= _LONGEST_CHANCE_PREFIX or not isinstance(prompt, str):
            return False
        return bool(prompt.strip()) and prompt.strip() in shared

    return _most(sample, holds)


def _shared_text(row: Row, layout: Layout) -> str | None:
    chosen, rejected = row.get(layout.chosen), row.get(layout.rejected)
    return commonprefix([chosen, rejected]) if isinstance(chosen, str) and isinstance(rejected, str) else None
