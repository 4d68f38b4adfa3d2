"""Networks and losses. Plain torch modules, with no knowledge of data or training."""
