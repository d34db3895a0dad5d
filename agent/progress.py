"""Progress reporting for long-running jobs."""

from collections.abc import Callable

type ProgressCallback = Callable[[int], None]  # called with each increment of work


def ignore_progress(amount: int) -> None:
    """A ProgressCallback that does nothing."""
