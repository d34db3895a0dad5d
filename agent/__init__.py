"""Pehchan: speaker verification for SIP telephone calls."""
