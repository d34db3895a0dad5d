"""The pjsua2 program. It runs on its own Python 3.12, with the standard library and pjsua2."""
