"""Where the cache is."""

import os
from pathlib import Path

ENTRY = ".fastdg"  # The cache's folder may hold a user's files too. The name of each entry of ours ends so.


def cache_folder(folder: str | os.PathLike[str] | None = None) -> Path:
    """`folder`, else FASTDG_CACHE_DIR, else the user's own."""
    folder = folder or os.environ.get("FASTDG_CACHE_DIR")
    if not folder:
        from platformdirs import user_cache_path

        folder = user_cache_path("fastdg", appauthor=False)
    return Path(folder).expanduser().absolute()
