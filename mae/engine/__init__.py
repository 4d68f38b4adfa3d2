"""The training loop and what it stands on. It runs any task, and knows nothing of images or models."""
