"""The time of each command, API route and console page, and of the engine's steps."""
