"""A file of benchmark results that release 0.1.0 wrote still reads."""

from pathlib import Path

from numbasoftmax.lab import results


def test_a_results_file_reads():
    rows = results.read(Path(__file__).with_name("results_v1.csv"))
    assert len(rows) == 16
    assert [(row.contender, row.nanoseconds) for row in rows[:2]] == [
        ("numbasoftmax", 89395),
        ("PyTorch", 216869),
    ]
