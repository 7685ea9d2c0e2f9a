"""A pytest plugin that logs each test's fate as it happens, so that a run that is killed still says what ran."""

import json
import os
from pathlib import Path
from typing import Any

from bench.results import without_paths

VARIABLE = "FASTDG_OUTCOMES"  # names the log
Outcomes = dict[str, tuple[str, str]]  # test -> "passed", "failed" or "not run", and why


def read(log: Path) -> Outcomes:
    outcomes: Outcomes = {}
    for line in log.read_text().splitlines() if log.exists() else []:
        test, status, reason = json.loads(line)
        if test not in outcomes or outcomes[test][0] == "not run" or status == "failed":
            outcomes[test] = status, reason
    return outcomes


class Logger:
    """Hooks for the main pytest process. Under pytest-xdist the workers' reports arrive there too."""

    def __init__(self, log: str) -> None:
        self.log = log

    def write(self, test: str, status: str, reason: str = "") -> None:
        with open(self.log, "a") as file:
            file.write(json.dumps([without_paths(test), status, without_paths(reason)[-500:]]) + "\n")

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:  # without those that `-k` left out
            self.write(item.nodeid, "not run", "the step ended first")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.write(report.nodeid, "failed", crash.message[:500] if crash else str(report.longrepr))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self.write(report.nodeid, "not run", reason.removeprefix("Skipped: "))
        elif report.when == "call":
            self.write(report.nodeid, "passed")

    pytest_collectreport = pytest_runtest_logreport  # a module that does not import, or is skipped whole


class XdistLogger(Logger):
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        if node.gateway.id == "gw0":  # every worker collects the same tests
            for test in ids:
                self.write(test, "not run", "the step ended first")


def pytest_configure(config: Any) -> None:
    # Taken out of the environment, so that workers and any pytest that a test starts log nothing.
    if log := os.environ.pop(VARIABLE, None):
        config.pluginmanager.register((XdistLogger if config.pluginmanager.hasplugin("xdist") else Logger)(log))
