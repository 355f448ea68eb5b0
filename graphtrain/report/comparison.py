"""A comparison as a sentence, and as CSV, Markdown, LaTeX and HTML."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

import polars as pl

from graphtrain.errors import listing
from graphtrain.files import write_text
from graphtrain.report.pages import render
from graphtrain.spreadsheet import write_csv

LEVEL = 0.05
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "\n": " ",
} | {c: "\\" + c for c in "&%$#_{}"}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # GNN, model or baseline
    mean: float
    std: float | None
    seconds: float  # for one split


@dataclass(frozen=True)
class Pair:
    ahead: str
    behind: str
    difference: float
    p: float
    p_holm: float


@dataclass(frozen=True)
class Comparison:
    data: str
    metric: str
    folds: int
    entries: list[Entry]  # the best first
    pairs: list[Pair]

    def p_holm(self, ahead: Entry, behind: Entry) -> float | None:
        """None unless `ahead` is ahead of `behind`."""
        return next(
            (pair.p_holm for pair in self.pairs if (pair.ahead, pair.behind) == (ahead.name, behind.name)), None
        )

    def beats(self, ahead: Entry, behind: Entry) -> bool:
        p = self.p_holm(ahead, behind)
        return p is not None and p < LEVEL

    @property
    def method(self) -> str:
        test = (
            f"t-tests over {self.folds} folds, corrected for their overlap (Nadeau and Bengio)"
            if self.folds > 1
            else "bootstrap over the test graphs"
        )
        return (
            f"Test {self.metric} on {self.data}. Paired {test}, with Holm's correction over all {len(self.pairs)} "
            "pairs."
        )

    @property
    def verdict(self) -> str:
        first, second = self.entries[:2]
        lead, p = first.mean - second.mean, self.p_holm(first, second)
        noise = "beyond noise" if self.beats(first, second) else "within noise"
        said = (
            f"{first.name} ties with {second.name}"
            if lead < 1e-12
            else f"{first.name} is ahead of {second.name} by {lead:.4f}, which is {noise} (p = {p:.2g})"
        )
        networks, baselines = ([entry for entry in self.entries if entry.kind == kind] for kind in ("GNN", "baseline"))
        if winners := [entry.name for entry in networks if all(self.beats(entry, baseline) for baseline in baselines)]:
            return (
                f"{said}; {listing(winners)} {'beats' if len(winners) == 1 else 'beat'} all the baselines beyond noise."
            )
        if networks and networks[0].mean > baselines[0].mean:
            return f"{said}; no GNN beats all the baselines beyond noise."
        return f"{said}; no GNN beats the best baseline." if networks else f"{said}; no GNN took part."

    def table(self, plus_minus: str = "±") -> tuple[list[str], list[list[str]]]:
        rows = []
        for entry in self.entries:
            p, spread = (
                self.p_holm(self.entries[0], entry),
                "" if entry.std is None else f" {plus_minus} {entry.std:.4f}",
            )
            rows.append(
                [
                    entry.name,
                    entry.kind,
                    f"{entry.mean:.4f}{spread}",
                    f"{entry.seconds:.1f}",
                    "" if p is None else f"{p:.2g}",
                ]
            )
        return ["model", "kind", self.metric, "s/split", "p against best"], rows


def write_comparison(folder: Path, comparison: Comparison) -> None:
    header, rows = comparison.table()
    against_best = [comparison.p_holm(comparison.entries[0], entry) for entry in comparison.entries]
    table = pl.DataFrame(list(map(asdict, comparison.entries))).with_columns(
        p_holm=pl.Series(against_best), metric=pl.lit(comparison.metric)
    )
    write_csv(folder / "comparison.csv", [table])
    write_csv(folder / "pairs.csv", [pl.DataFrame(list(map(asdict, comparison.pairs)))])

    lines = [f"| {' | '.join(map(_markdown, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---|---|--:|--:|--:|")
    write_text(
        folder / "comparison.md",
        "\n".join([*lines, "", _markdown(comparison.method), "", _markdown(comparison.verdict), ""]),
    )

    first, *others = (" & ".join(map(_latex, row)) + r" \\" for row in (header, *rows))
    caption = rf"\caption{{{_latex(comparison.method)} {_latex(comparison.verdict)}}}"
    body = [
        r"\begin{table}",
        r"\centering",
        r"\begin{tabular}{llrrr}",
        r"\hline",
        first,
        r"\hline",
        *others,
        r"\hline",
        r"\end{tabular}",
        caption,
        r"\end{table}",
        "",
    ]
    write_text(folder / "comparison.tex", "\n".join(body))
    render(
        folder / "comparison.html", "comparison.html", title=f"Comparison on {comparison.data}", comparison=comparison
    )


def _markdown(text: str) -> str:
    return re.sub(r"([\\|*`<>\[\]]|\b_|_\b)", r"\\\1", text).replace("\n", " ")


def _latex(text: str) -> str:
    return "".join(r"$\pm$" if c == "±" else _LATEX.get(c, c) for c in text)
