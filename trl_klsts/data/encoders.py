"""Token ids for many texts or conversations: what TRL gets from one call for each."""

from typing import Any

from transformers import PreTrainedTokenizerFast, ProcessorMixin
from trl.data_utils import prepare_multimodal_messages

from .chat_template import tokenizer_of
from .messages import Messages

Ids = list[int]
# Arguments of `apply_chat_template` that act on the tokens, and not on the rendered text.
_TOKEN_ARGUMENTS = {"sanitize_control_tokens", "padding", "truncation", "max_length", "tokenizer_kwargs"}


class Encoder:
    """Asks a tokenizer or processor for one sequence at a time, which is right whatever it overrides."""

    def __init__(self, processing_class: Any) -> None:
        self.processing_class = processing_class
        self.tokenizer = tokenizer_of(processing_class)

    def texts(self, texts: list[str]) -> list[Ids]:
        bos = self.tokenizer.bos_token
        has_bos = [bos is not None and text.startswith(bos) for text in texts]
        ids = {
            own_bos: iter(
                self._encode([t for t, has in zip(texts, has_bos, strict=True) if has == own_bos], not own_bos)
            )
            for own_bos in set(has_bos)
        }
        return [next(ids[own_bos]) for own_bos in has_bos]

    def chats(self, prompts: list[Messages], wholes: list[Messages], kwargs: dict[str, Any]) -> list[Ids]:
        """The ids of `prompts`, each ready for an answer, and then those of `wholes`, which hold two a prompt."""
        return [
            *(self._chat(prompt, add_generation_prompt=True, **kwargs) for prompt in prompts),
            *(self._chat(whole, **kwargs) for whole in wholes),
        ]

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


class BatchEncoder(Encoder):
    """Hands whole batches to the Rust backend, which uses every core and skips offsets and masks."""

    def chats(self, prompts: list[Messages], wholes: list[Messages], kwargs: dict[str, Any]) -> list[Ids]:
        if _TOKEN_ARGUMENTS & kwargs.keys():
            return super().chats(prompts, wholes, kwargs)
        render = self.tokenizer.apply_chat_template
        texts = render(prompts, tokenize=False, add_generation_prompt=True, **kwargs)
        return self._encode(texts + render(wholes, tokenize=False, **kwargs), add_special_tokens=False)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[Ids]:
        # A plain call clears the padding and truncation that an earlier call, or tokenizer.json, left on the backend.
        self.tokenizer("")
        distinct = list(dict.fromkeys(texts))
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(distinct, add_special_tokens=add_special_tokens)
        ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
        return [ids[text] for text in texts]


def encoder_for(processing_class: Any) -> Encoder:
    is_unchanged = isinstance(processing_class, PreTrainedTokenizerFast) and all(
        getattr(type(processing_class), method) is getattr(PreTrainedTokenizerFast, method)
        for method in ("__call__", "_encode_plus", "apply_chat_template")
    )
    if is_unchanged and not processing_class.sanitize_control_tokens:
        return BatchEncoder(processing_class)
    return Encoder(processing_class)
