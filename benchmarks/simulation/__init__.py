"""Simulated channels, caller behaviour and voice transforms."""
