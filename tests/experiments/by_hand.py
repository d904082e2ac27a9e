"""Log-probabilities from transformers and PEFT alone, one answer at a time."""

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.tiny import tiny_tokenizer


def log_probs(pairs, model, adapter=None):
    """The sums and the token counts, each with a row a pair."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), tiny_tokenizer()
    network = PeftModel.from_pretrained(network, adapter) if adapter else network

    def score(prompt, answer):
        start, ids = len(tokenizer(prompt).input_ids), torch.tensor([tokenizer(f"{prompt}{answer}</s>").input_ids])
        with torch.no_grad():
            tokens = network(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[start - 1 :]
        return tokens.sum().item(), len(tokens)

    found = np.array([[score(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in pairs])
    return found[..., 0], found[..., 1]


def margins(by_side):
    return by_side[:, 0] - by_side[:, 1]
