"""Error rate measurement, using the production verifier."""
