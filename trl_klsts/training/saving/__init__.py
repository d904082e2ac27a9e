"""Saving a model with the record of what it was trained on."""
