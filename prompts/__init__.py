"""Prompt text, rendered audio, and the scripts that render and check it."""
