from pathlib import Path

import pytest
import torch

from bench.ops import all_rows
from bench.timing import warm_up

LOSSES = ("match_infonce", "infonce", "supcon", "mmd", "coral", "match_distance", "mix_gather")


def pytest_addoption(parser: pytest.Parser) -> None:
    here = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=["cpu", "cuda"], default=here, help="whose rows to run")
    parser.addoption("--results", type=Path, help="the folder to write to (default: bench/results)")
    parser.addoption("--tiny", action="store_true", help="a trial on tiny inputs, saved only with --results")
    parser.addoption(
        "--warm-up", type=int, metavar="N", help="first compile the rows in N processes (default: on a GPU, every core)"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "losses: the rows of the losses and of mixing, without the sweep")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "row" in metafunc.fixturenames:
        rows = [row for row in all_rows().values() if row.device == metafunc.config.getoption("device")]
        cases = [
            pytest.param(row, id=row.id, marks=[pytest.mark.losses] if row.op in LOSSES and not row.sweep else [])
            for row in rows
        ]
        metafunc.parametrize("row", cases)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    options = session.config.option
    processes = options.warm_up
    if processes is None:
        processes = warm_up.processes_for_the_card() if options.device == "cuda" and torch.cuda.is_available() else 0
    if processes and session.items and not options.collectonly:
        ids = [item.callspec.id for item in session.items if isinstance(item, pytest.Function)]
        warm_up.compile_rows(ids, options.tiny, processes)
