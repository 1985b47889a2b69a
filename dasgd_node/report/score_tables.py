"""The tables of a finished run: its sites, its classes, training alone, and coefficients."""

from collections.abc import Sequence

from dasgd_node.report.closing import comparisons, site_score
from dasgd_node.report.page import Table
from dasgd_node.report.runs import Run
from dasgd_node.scores.coefficients import Coefficients
from dasgd_node.scores.estimates import Estimate
from dasgd_node.scores.findings import Findings, ScoresFile, Site
from dasgd_node.scores.scorecard import Scorecard
from dasgd_node.scores.wording import leading, name_of, with_interval

_INTERVALS = "Brackets hold 95% intervals."
_GUESSES = ("baseline_accuracy", "baseline_rmse", "event_rate")
_BY_PART = ("recall", "precision", "auroc", "average_precision", "brier", "calibration_error")
_PARTS = {"classes": "Class", "labels": "Label", "quantities": "Target"}


def score_tables(run: Run, findings: Findings) -> list[Table]:
    tables = [
        _sites(run, findings),
        findings.card and _parts(findings.card),
        _alone(run.score_files),
        findings.coefficients and _coefficients(findings.coefficients),
    ]
    return [table for table in tables if table and table.rows]


def _sites(run: Run, findings: Findings) -> Table:
    sites = findings.sites or {file.id: file.own for file in run.score_files if file.own}
    sites, card = {peer: site for peer, site in sites.items() if site.samples}, findings.card
    cards = [each for each in (card, *(site.card for site in sites.values())) if each]
    keys = [key for each in cards for key in leading(each) if key != "balanced_accuracy"]
    keys += [key for key in _GUESSES if any(key in each.scores for each in cards)]
    keys += [key for site in sites.values() for key in site.means]
    several = any(each.has_several_targets for each in cards)
    keys = [key for key in dict.fromkeys(keys) if not (several and key == "baseline_rmse")]

    def row(name: str, site: Site, rows: str) -> list[str]:
        return [name, rows, f"{site.samples:,}", *(site_score(site, key) for key in keys)]

    rows = [row(p, site, "held out" if site.held_out else "test set") for p, site in sites.items()]
    if findings.samples:
        means = {k: mean for k in keys if (mean := run.furthest.last(f"test_{k}")) is not None}
        network = Site.model_construct(
            samples=findings.samples, held_out=False, means=means, card=card
        )
        name = "Network" + ", with noise" * (not findings.sites)
        rows.insert(0, row(name, network, findings.scored_on))
    caption = f"{_INTERVALS} A dash is a score that these rows do not define."
    caption += " A site's own scores are exact." * (not findings.sites)
    headings = ["Site", "Scored on", "Rows", *map(_heading, keys)]
    return Table("Sites", headings, rows, ("Site", "Scored on"), caption)


def _parts(card: Scorecard) -> Table | None:
    if len(card.parts) < 2 or card.task not in _PARTS:
        return None
    keys = [k for k in (*_BY_PART, "r2", "mae", "rmse") if any(k in p.scores for p in card.parts)]
    rows = [
        [part.name, f"{part.samples:,}", *(with_interval(k, part.scores.get(k)) for k in keys)]
        for part in card.parts
    ]
    kind, title = _PARTS[card.task], "Targets" if card.task == "quantities" else card.task.title()
    headings = [kind, "Rows", *map(_heading, keys)]
    return Table(title, headings, rows, (kind,), f"Over the whole network. {_INTERVALS}")


def _alone(files: Sequence[ScoresFile]) -> Table:
    rows = [[peer, f"{count:,}", *rest] for peer, count, *rest in comparisons(files)]
    headings = ["Site", "Rows", "Score", "Trained together", "Trained alone"]
    caption = f"Both models on each site's own rows. {_INTERVALS}"
    return Table("Was joining worth it?", headings, rows, ("Site", "Score"), caption)


def _coefficients(table: Coefficients) -> Table:
    def spread(estimate: Estimate | None) -> str:
        return "{:.4g} ({:.4g} to {:.4g})".format(*dict(estimate).values()) if estimate else "-"

    rows = [
        [
            term.equation,
            term.term,
            *([spread(term.ratio)] if table.ratio else []),
            spread(term.interval) if term.interval else f"{term.value:.4g}",
            "-" if term.error is None else f"{term.error:.4g}",
            "-" if term.p is None else "< 0.001" if term.p < 0.001 else f"{term.p:.3f}",
        ]
        for term in table.terms
    ]
    ratio = [table.ratio.capitalize()] if table.ratio else []
    headings = ["Outcome", "Term", *ratio, "Coefficient", "Standard error", "p"]
    caption = f"For one unit of each column, from {table.rows:,} training rows. {_INTERVALS}"
    caption += " A dash marks a term that the rows cannot tell from others." * any(
        term.error is None for term in table.terms
    )
    return Table("Coefficients", headings, rows, ("Outcome", "Term"), caption)


def _heading(key: str) -> str:
    name = name_of(key)
    return name[:1].upper() + name[1:]
