"""A tiny LLaVA with its processor and a few pairs about images."""

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from tests.tiny import tiny_model, tiny_pairs, tiny_tokenizer

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_llava():
    """The keyword arguments of `make_trainer`."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = LlavaProcessor(images, tokenizer, 4, "default", chat_template=TEMPLATE, num_additional_image_tokens=1)
    tower = CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = LlavaConfig(
        vision_config=tower,
        text_config=tiny_model().config,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
    rows = [row | {"images": [Image.fromarray(image)]} for row, image in zip(conversations(), pixels, strict=True)]
    return {
        "model": LlavaForConditionalGeneration(config),
        "processing_class": processor,
        "data": Dataset.from_list(rows),
    }


def conversations():
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in tiny_pairs()]
