"""Run each row under pytest-benchmark, and record it as soon as it ends, however it ends."""

from typing import Any

import pytest

from bench import machine, results
from bench.report.ops import in_brief
from bench.timing.measure import measure
from bench.timing.rows import NotRun, Row
from fastdg.cli.check import versions


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")  # rows of memory alone, and rows not run
@pytest.mark.filterwarnings("error:steps are not captured")
def test_row(row: Row, benchmark: Any, pytestconfig: pytest.Config) -> None:
    tiny = pytestconfig.getoption("tiny")
    folder = pytestconfig.getoption("results") or (None if tiny else results.FOLDER)

    def record(**fields: Any) -> None:
        about = {"op": row.op, "shape": row.name, "goals": dict(row.goals), "memory_goal": row.memory_goal}
        stamp = {"date": results.today(), "versions": versions()}
        if folder:
            results.add_row(folder, machine.hardware(row.device), row.id, about | fields | stamp)

    try:
        figures = measure(row, benchmark, tiny)
    except NotRun as reason:
        record(status="not run", reason=str(reason))
        pytest.skip(str(reason))
    except Exception as error:
        record(status="failed", reason=results.without_paths(f"{type(error).__name__}: {error}"))
        raise
    record(status="measured", **figures)
    print(f"\n{row.id}: {in_brief({'goals': row.goals} | figures)}")
