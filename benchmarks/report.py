"""Turns results into the tables and the chart of `docs/performance.md`."""

import re
from pathlib import Path
from statistics import geometric_mean

import pandas as pd
from matplotlib.figure import Figure

from .suites import SUITES

COLUMNS = ["suite", "case", "candidate", "microseconds"]
_PAR = 0.97
_CHARTED = {"many-rows": "_scaled_mm", "epilogues": "stock compiled", "few-rows": "_scaled_mm", "softmax": "torch"}


def _times(results: pd.DataFrame, suite: str) -> pd.DataFrame:
    rows = results[results.suite == suite]
    return rows.pivot_table("microseconds", "case", "candidate", sort=False).rename_axis(None, axis="columns")


def _speeds(times: pd.DataFrame, suite: str) -> dict[str, pd.Series]:
    best = {"torch": times.filter(like="torch "), "the best peer": times.filter(regex="^(?!ours)")}
    times = times.assign(**{name: columns.min(axis="columns") for name, columns in best.items()})
    peers = [peer for peer in SUITES[suite].peers if peer in times]
    return {peer: times[peer] / times[list(SUITES[suite].ours)].max(axis="columns") for peer in peers}


def _distribution(times: pd.DataFrame, suite: str) -> str:
    """Of each operator's speeds, and then every loss."""
    (speeds,) = _speeds(times, suite).values()
    summary = {"cases": "size", "worst": "min", "median": "median", "geometric mean": geometric_mean, "best": "max"}
    summary[f"under {_PAR}"] = lambda ratios: (ratios < _PAR).sum()
    groups = (speeds.groupby(key, sort=False) for key in (lambda case: case.partition(":")[0], lambda case: "all"))
    rows = pd.concat(group.agg(**summary) for group in groups).rename_axis("operator")
    losses = times.filter(like="ours").assign(
        **{"best peer": times.filter(regex="^(?!ours)").min(axis="columns"), "speed": speeds}
    )
    tables = (rows, losses[speeds < _PAR].sort_values("speed"))
    return "\n\n".join(x.astype(float).round(2).astype(object).fillna("").to_markdown() for x in tables)


def table(results: pd.DataFrame, suite: str) -> str:
    """Microseconds, and then each peer's time over ours."""
    times = _times(results, suite)
    if suite == "sweep":
        return _distribution(times, suite)
    cells = times.map("{:.1f}".format)
    for peer, ratios in _speeds(times, suite).items():
        cells[f"vs {peer}"] = ratios.map("{:.2f}x".format)
        cells.loc["geometric mean", f"vs {peer}"] = f"**{geometric_mean(ratios.dropna()):.2f}x**"
    return cells.fillna("").replace(["nan", "nanx"], "").to_markdown(disable_numparse=True)


def _chart(results: pd.DataFrame, path: Path) -> None:
    charted = {suite: peer for suite, peer in _CHARTED.items() if suite in set(results.suite)}
    times = {suite: _times(results, suite) for suite in charted}
    figure = Figure(figsize=(8, 1.5 + 0.24 * sum(map(len, times.values()))), layout="constrained")
    panels = figure.subplots(len(charted), sharex=True, squeeze=False, height_ratios=[*map(len, times.values())])
    for panel, (suite, peer) in zip(panels[:, 0], charted.items(), strict=True):
        speed = _speeds(times[suite], suite)[peer][::-1]
        panel.bar_label(panel.barh(speed.index, speed), fmt="%.2fx", padding=2)
        panel.axvline(1, color="black", linewidth=1)
        panel.margins(x=0.1, y=0.02)
        panel.set_title(f"{suite.replace('-', ' ')}: speed relative to {peer}", loc="left")
    figure.savefig(path, dpi=110)


def write(results: pd.DataFrame, page: Path) -> None:
    """Refill each `<!-- suite -->` ... `<!-- end -->` of `page`, and draw the chart beside it."""
    text = page.read_text()
    for suite in results.suite.unique():
        text = re.sub(rf"(?s)(<!-- {suite} -->\n).*?(<!-- end -->)", rf"\g<1>{table(results, suite)}\n\g<2>", text)
    page.write_text(text)
    if set(_CHARTED) & set(results.suite):
        _chart(results, page.with_suffix(".png"))
