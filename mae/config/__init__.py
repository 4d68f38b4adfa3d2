"""Settings: frozen dataclasses, and the loader that fills them from presets, files and overrides."""
