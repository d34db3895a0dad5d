"""The SQL database, the Redis cache, and the encryption of stored values."""
