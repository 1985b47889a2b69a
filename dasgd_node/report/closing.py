"""Sentences on a finished run's scores, for the terminal's last lines and for a page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dasgd_node.report.wording import amount, listed, score
from dasgd_node.scores import wording
from dasgd_node.scores.findings import Findings, ScoresFile, Site

_KINDS = {"test set": "test", "held out": "held-out", "both": "test and held-out"}


def rows_of(findings: Findings) -> str:
    """Such as "held-out rows". Noisy scores count people."""
    noisy = findings.card and findings.card.noisy
    return f"{_KINDS[findings.scored_on]} {'people' if noisy else 'rows'}"


def headline_scores(scores: Mapping[str, Any], findings: Findings | None) -> str:
    """The score that suits the task, and then the accuracy or the loss."""
    card = findings.card if findings else None
    if not card or (key := next(iter(wording.leading(card)), "accuracy")) == "accuracy":
        return score(scores)
    lead = f"{wording.name_of(key)} {wording.figure(key, card.scores[key].value)}"
    return ", ".join(filter(None, [lead, score(scores)]))


def score_lines(findings: Findings) -> list[str]:
    if findings.card:
        return wording.lines(findings.card, rows_of(findings))
    if findings.samples == 0:
        return ["There are no test scores: no site has a test set, and no rows were held out."]
    return (
        [f"The scores are of {findings.samples:,} {rows_of(findings)}."] if findings.samples else []
    )


def suspicion(findings: Findings, files: Sequence[ScoresFile]) -> str:
    """A warning, or none. Under privacy only a site's own folder shows where it stands."""
    suspects = findings.suspects
    if not findings.sites:
        suspects = [f.id for f in files if f.own and f.own.standing == "worse than chance"]
    if not suspects:
        return ""
    return (
        f"The model does worse than chance on the data of {listed(suspects)}. Check whether the "
        "labels are inverted there, or mean something else than at the other sites."
    )


def comparisons(files: Sequence[ScoresFile]) -> Iterator[tuple[str, int, str, str, str]]:
    """For each site that trained alone: its id and rows, a score's name, and both values."""
    for file in files:
        if file.own and file.alone:
            key = _shared_score(file.own, file.alone)
            together, alone = (site_score(site, key) for site in (file.own, file.alone))
            yield file.id, file.own.samples, wording.name_of(key), together, alone


def site_score(site: Site, key: str) -> str:
    if site.card and key in site.card.scores:
        return wording.with_interval(key, site.card.scores[key])
    return amount(key, site.means.get(key))


def _shared_score(one: Site, other: Site) -> str:
    if one.card and other.card:
        return next((k for k in wording.leading(one.card) if k in other.card.scores), "loss")
    return "accuracy" if "accuracy" in one.means else "loss"
