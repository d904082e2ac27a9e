"""The `chat_template` setting."""

import os
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin


def template_text(chat_template: object) -> str:
    if isinstance(chat_template, str):
        text = Path(chat_template).read_text("utf-8-sig") if os.path.isfile(chat_template) else chat_template
        if "{{" in text:
            return text
    raise ValueError(f"`chat_template` must be a Jinja template or a file that holds one, not {chat_template!r}.")


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class


def set_chat_template(processing_class: Any, chat_template: str) -> None:
    # A processor and its tokenizer each render with, and save, a template of their own.
    processing_class.chat_template = tokenizer_of(processing_class).chat_template = template_text(chat_template)
