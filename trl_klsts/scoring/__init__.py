"""Tokens in, log-probabilities out: packing, attention and the reference cache."""
