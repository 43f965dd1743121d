"""A pytest plugin that ends a run by saying which tests did not run, and why."""

from collections import Counter

import pytest

REASON = pytest.StashKey[str]()  # why a test was deselected


class Tally:
    def __init__(self):
        self.left_out = Counter()

    def pytest_deselected(self, items):
        self.left_out.update(item.stash.get(REASON, "not chosen by your options") for item in items)

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):  # under xdist, only the workers collect
            session.config.workeroutput["left_out"] = dict(self.left_out)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        # All workers leave out the same tests, so counts are not added. A crashed one has none.
        self.left_out |= Counter(getattr(node, "workeroutput", {}).get("left_out"))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter):
        yield  # so that this comes after pytest's own summary
        reports = terminalreporter.stats.get("skipped", [])
        skipped = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in reports)
        terminalreporter.section(
            f"not run: {self.left_out.total()} left out, {len(reports)} skipped"
        )
        for fate, reasons in ("left out", self.left_out), ("skipped", skipped):
            for reason, count in reasons.most_common():
                terminalreporter.line(f"{count:5} {fate}: {reason}")
