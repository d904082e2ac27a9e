"""Token ids for many texts or conversations: what TRL gets from one call for each."""

from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl.data_utils import prepare_multimodal_messages

from .chat_template import tokenizer_of
from .messages import Messages

Ids = list[int]


class Encoder:
    """Asks a tokenizer or processor for one sequence at a time, which is right whatever it overrides."""

    def __init__(self, processing_class: Any) -> None:
        self.processing_class = processing_class
        self.tokenizer = tokenizer_of(processing_class)

    @property
    def can_chat(self) -> bool:
        # Some tokenizers, such as Mistral's own, format chats in code.
        in_code = type(self.tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
        return in_code or bool(self.processing_class.chat_template)

    def identity(self) -> object:
        """All that the ids depend on, for a cache key."""
        return self.processing_class

    def texts(self, prompts: list[str], wholes: list[str]) -> list[Ids]:
        """The ids of `prompts` and then those of `wholes`, which continue each prompt in two ways."""
        return self._encode_with_bos(prompts + wholes)

    def chats(self, prompts: list[Messages], wholes: list[Messages], kwargs: dict[str, Any]) -> list[Ids]:
        """As `texts`, through the chat template."""
        return [
            *(self._chat(prompt, add_generation_prompt=True, **kwargs) for prompt in prompts),
            *(self._chat(whole, **kwargs) for whole in wholes),
        ]

    def _encode_with_bos(self, texts: list[str]) -> list[Ids]:
        """The tokenizer adds its special tokens, unless a text already starts with BOS."""
        bos = self.tokenizer.bos_token
        has_bos = [bos is not None and text.startswith(bos) for text in texts]
        ids = {
            own_bos: iter(
                self._encode([t for t, has in zip(texts, has_bos, strict=True) if has == own_bos], not own_bos)
            )
            for own_bos in set(has_bos)
        }
        return [next(ids[own_bos]) for own_bos in has_bos]

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[Ids]:
        options = {"add_special_tokens": add_special_tokens, "return_tensors": None}
        return [self._ids(self.processing_class(text=text, **options)) for text in texts]

    def _chat(self, messages: Messages, **kwargs: Any) -> Ids:
        if isinstance(self.processing_class, ProcessorMixin):
            messages = prepare_multimodal_messages(messages)
        options = {"tokenize": True, "return_dict": True, "return_tensors": None, "tools": None}
        return self._ids(self.processing_class.apply_chat_template(messages, **options | kwargs))

    def _ids(self, encoded: Any) -> Ids:
        ids = encoded["input_ids"]
        return ids[0] if isinstance(self.processing_class, ProcessorMixin) else ids
