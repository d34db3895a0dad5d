"""The processes of a running server: their supervisor, the dialogue server, Redis and health."""
