"""Measurements of accuracy, load and speed."""

import os

# As `pehchan` does. An idle BLAS thread spins, which would be counted as the engine's CPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
