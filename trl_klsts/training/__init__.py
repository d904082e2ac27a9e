"""The pieces that `PPPOTrainer` wires together."""
