"""Writing checkpoints that survive a kill, and resuming from them."""
