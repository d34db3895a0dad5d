"""A scripted caller, for the demo and for smoke and load tests."""
