"""Checks and times the plugin beside whichever peers are installed, and updates docs/performance.md."""

import argparse
import os
import sys
from pathlib import Path

import pandas as pd
import torch

from . import report, runner
from .suites import SUITES

_HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--results", type=Path, default=_HERE / "results.csv", help="other suites' rows are kept")
    parser.add_argument("--page", type=Path, default=_HERE.parent / "docs" / "performance.md")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--report-only", action="store_true", help="time nothing, and rewrite the page from --results")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not options.report_only and not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU")

    suites = options.suites or list(SUITES)
    rows = [] if options.report_only else runner.run(suites, options.workers)
    failures = [f"{row['case']}: {row['failure']}" for row in rows if "failure" in row]
    results = pd.DataFrame([row for row in rows if "failure" not in row], columns=report.COLUMNS)
    if options.results.exists():
        earlier = pd.read_csv(options.results)
        results = pd.concat([earlier[~earlier.suite.isin(results.suite)], results])
    results.to_csv(options.results, index=False)
    for suite in suites:
        if suite in set(results.suite):
            print(f"\n{suite}\n{report.table(results, suite)}")
    report.write(results, options.page)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
