"""The test suite's tests that need a GPU, or that guard its path with fake tensors."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

from gpu_checks.cases import Bench, Case
from gpu_checks.parts import PART_SECONDS
from gpu_checks.rows import Row

_ROOT = Path(__file__).resolve().parents[2]
_KEYWORDS = "cuda", "a_gpu"
# Its own tests run this part.
_LEFT_OUT = "test_check_gpu.py"
_MISSING_MODULE = re.compile(
    r"^E\s+ModuleNotFoundError: No module named '(?!trainkit|tests)([\w.]+)'", re.MULTILINE
)
_NOTE_LINES = 30


def cases(_bench: Bench) -> Iterator[Case]:
    yield Case("pytest", _run_pytest, seconds=PART_SECONDS, alone=True)


def _run_pytest(bench: Bench) -> None:
    """Only the modules that name a keyword are collected, as others import packages for other purposes."""
    os.chdir(_ROOT)
    modules = [
        str(path)
        for path in sorted(Path("tests").rglob("test_*.py"))
        if path.name != _LEFT_OUT and any(word in f"{path} {path.read_text('utf-8')}" for word in _KEYWORDS)
    ]
    options = ["-k", " or ".join(_KEYWORDS), "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main(
        [*options, "-rs", f"--basetemp={bench.folder}", *modules], [_RowForEachModule(bench)]
    )
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}")


class _RowForEachModule:
    """A pytest plugin. Each row is sent once its module is over, so that a later crash does not lose it."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._module = ""
        self._reports: list[pytest.TestReport | pytest.CollectReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add(report)

    def pytest_sessionfinish(self) -> None:
        self._send()

    def _add(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if (module := report.nodeid.partition("::")[0]) != self._module:
            self._send()
        self._module = module
        self._reports.append(report)

    def _send(self) -> None:
        reports, self._reports = self._reports, []
        if not reports:
            return
        tests, notes = defaultdict(list), []
        for report in reports:
            tests[outcome := _outcome(report)].append(report.nodeid)
            if outcome == "failed":
                notes += [report.nodeid, *report.longreprtext.splitlines()[-_NOTE_LINES:]]
        counts = Counter({outcome: len(names) for outcome, names in tests.items()})
        measured = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        verdict = "FAILED" if counts["failed"] else "passed" if counts["passed"] else "skipped"
        name = self._module.removeprefix("tests/")
        self._bench.report(Row(name, measured, "none failed", verdict, dict(tests), notes))


def _outcome(report: pytest.TestReport | pytest.CollectReport) -> str:
    if report.failed and (missing := _MISSING_MODULE.search(report.longreprtext)):
        return f"skipped (needs {missing[1]})"
    if report.skipped and isinstance(report.longrepr, tuple):
        return f"skipped ({report.longrepr[2].removeprefix('Skipped: ')})"
    return report.outcome
