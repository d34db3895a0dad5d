"""Training of the released models. Nothing here is needed to serve calls."""

import os

# NumPy's idle BLAS threads would spin against PyTorch's, and nearly double the time of a step.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
