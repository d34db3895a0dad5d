"""The call flow: events in, actions out. It does no I/O, and its clock is passed in."""
