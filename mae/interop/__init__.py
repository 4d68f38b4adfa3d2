"""Weights in and out: our checkpoints, timm, Hugging Face, and the paper's files."""
