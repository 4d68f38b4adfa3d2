"""Is it learning? Held-out metrics and pictures."""
