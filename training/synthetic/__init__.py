"""Training of the synthetic speech detector."""
