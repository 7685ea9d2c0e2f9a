"""Spares Python's garbage collector work in the processes that are ours: the command's, and a search's workers."""

import atexit
import gc


def skip_what_is_imported() -> None:
    """Torch leaves very many lasting objects, which each full collection and the exit would walk again."""
    gc.freeze()
    atexit.register(gc.freeze)
