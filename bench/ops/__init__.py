"""One module for each op, with its baselines and its `ROWS`. A new module is found by itself."""

import importlib
import pkgutil

from bench.timing.rows import Row


def all_rows() -> dict[str, Row]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {row.id: row for module in modules for row in module.ROWS}
