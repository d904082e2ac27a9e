"""From pairs to token ids, divided between prompt and answers where TRL divides them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .cells import place
from .encoder import Encoder, Ids
from .pair import Pair
from .prefixes import common_length


class Tokens(NamedTuple):
    prompt: Ids
    chosen: Ids
    rejected: Ids
    # The prompt alone ends in other tokens than it does before its answers.
    prompt_end_moved: bool = False


def tokenise(pairs: list[Pair], encoder: Encoder, name: str, indices: Sequence[int]) -> list[Tokens]:
    try:
        return _tokenise(pairs, encoder)
    except Exception:
        # A chat template can raise anything, and a batch does not tell for which row.
        for pair, index in zip(pairs, indices, strict=True):
            try:
                _tokenise([pair], encoder)
            except Exception as error:
                raise ValueError(f"{place(name, index)} cannot be tokenised: {error}") from error
        raise


def _tokenise(pairs: list[Pair], encoder: Encoder) -> list[Tokens]:
    if not encoder.can_chat:
        pairs = [_as_text(pair) if pair.is_chat else pair for pair in pairs]
    groups = defaultdict(list)
    for position, pair in enumerate(pairs):
        groups[pair.is_text, pair.is_chat, repr(pair.template_kwargs)].append(position)
    tokens: dict[int, Tokens] = {}
    for positions in groups.values():
        tokens.update(zip(positions, _tokenise_alike([pairs[at] for at in positions], encoder), strict=True))
    return [tokens[position] for position in range(len(pairs))]


def _as_text(pair: Pair) -> Pair:
    if not pair.made_from_text:
        raise ValueError("it holds chat messages, and the tokenizer has no chat template. Set `chat_template`.")
    prompt = "".join(f"{message['content']}\n\n" for message in pair.prompt)
    return Pair(prompt, pair.chosen[0]["content"], pair.rejected[0]["content"])


def _tokenise_alike(pairs: list[Pair], encoder: Encoder) -> list[Tokens]:
    if not (pairs[0].is_text or pairs[0].is_chat):
        vocabulary_size = len(encoder.tokenizer)
        return [_checked(pair, vocabulary_size) for pair in pairs]
    prompts = [pair.prompt for pair in pairs]
    if pairs[0].is_chat:
        wholes = [pair.prompt + answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
        ids = encoder.chats(prompts, wholes, pairs[0].template_kwargs or {})
    else:
        eos = encoder.tokenizer.eos_token
        if eos is None:
            raise ValueError("a text answer ends with the tokenizer's `eos_token`, and it has none.")
        wholes = [
            pair.prompt + answer.removesuffix(eos) + eos for pair in pairs for answer in (pair.chosen, pair.rejected)
        ]
        ids = encoder.texts(prompts, wholes)
    count = len(pairs)
    return list(map(_divide, ids[:count], ids[count::2], ids[count + 1 :: 2]))


def _divide(prompt: Ids, with_chosen: Ids, with_rejected: Ids) -> Tokens:
    end = min(common_length(prompt, with_chosen), common_length(prompt, with_rejected))
    return Tokens(prompt[:end], with_chosen[end:], with_rejected[end:], end < len(prompt))


def _checked(pair: Pair, vocabulary_size: int) -> Tokens:
    for part, ids in {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}.items():
        if ids and not (min(ids) >= 0 and max(ids) < vocabulary_size):
            raise ValueError(f"its {part} ids are not all among the tokenizer's {vocabulary_size:,} tokens.")
    return Tokens(pair.prompt, pair.chosen, pair.rejected)
