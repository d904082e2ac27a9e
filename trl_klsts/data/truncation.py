"""The three length limits."""

from dataclasses import dataclass

from ..spelling import require_known
from .settings import PairSettings
from .tokens import Tokens


@dataclass(frozen=True)
class Limits:
    max_prompt_length: int | None
    max_completion_length: int | None
    max_length: int | None
    keeps_start: bool

    @classmethod
    def of(cls, settings: PairSettings) -> "Limits":
        require_known("truncation_mode", settings.truncation_mode, ("keep_start", "keep_end"))
        if settings.max_length is not None and settings.max_length < 1:
            raise ValueError(f"`max_length` must be positive, or null for no limit, not {settings.max_length}.")
        keeps_start = settings.truncation_mode == "keep_start"
        return cls(settings.max_prompt_length, settings.max_completion_length, settings.max_length, keeps_start)

    def cut(self, tokens: Tokens) -> Tokens:
        """Apply the limits on prompt and answers. `max_length` is left to TRL's collator."""
        if self.max_prompt_length is None and self.max_completion_length is None:
            return tokens
        prompt = tokens.prompt[-self.max_prompt_length :] if self.max_prompt_length else tokens.prompt
        end = self.max_completion_length
        return Tokens(prompt, tokens.chosen[:end], tokens.rejected[:end], tokens.prompt_end_moved)

    def drops(self, tokens: Tokens) -> bool:
        """Whether the prompt leaves no room for an answer."""
        return self.keeps_start and self.max_length is not None and len(tokens.prompt) >= self.max_length

    def seen(self, prompt: list[int], answer: list[int]) -> tuple[list[int], list[int]]:
        """What the collator leaves of a prompt and one answer."""
        excess = len(prompt) + len(answer) - (self.max_length or 0)
        if self.max_length is None or excess <= 0:
            return prompt, answer
        if self.keeps_start:
            return prompt[: self.max_length], answer[: max(0, len(answer) - excess)]
        return prompt[excess:], answer[-self.max_length :]
