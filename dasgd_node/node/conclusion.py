"""The sites' counts at the end of a run, and the findings that one member draws from them."""

from contextlib import suppress
from typing import Any

from dasgd_node.node.answers import Counts, names_of
from dasgd_node.node.linear import Equations
from dasgd_node.objective.learner import Learner
from dasgd_node.scores.arrays import Message
from dasgd_node.scores.coefficients import MOST_TERMS, NEAR_OPTIMUM, Coefficients, Information
from dasgd_node.scores.findings import Findings, Site, scored_on

# In a network larger than the first, a site tells no scores by class. Past the second it tells only
# its means, since every peer stores what every site has told.
MOST_DETAILED_SITES, MOST_CARDS = 32, 128


class Evidence(Message):
    """What some members have counted."""

    sites: dict[str, Site]
    # None where there are no rows, or if `whole` is false.
    counts: Counts | None
    # Whether all rows could be counted, and in one way.
    whole: bool
    information: Information | None

    def merged(self, other: "Evidence") -> "Evidence":
        counts: Any = self.counts or other.counts
        whole, information = self.whole and other.whole, None
        if self.counts and other.counts:
            try:
                whole &= self.counts.task == other.counts.task
                counts = counts.merged(other.counts) if whole else None
            except ValueError:
                # Honest sites may differ, as in the length to which they pad their targets.
                whole = False
        if self.information and other.information:
            information = self.information.merged(other.information)
        return Evidence(
            sites=other.sites | self.sites,
            counts=counts if whole else None,
            whole=whole,
            information=information,
        )


def to_tell(site: Site, members: int) -> Site:
    card = site.card.brief() if site.card and members <= MOST_CARDS else None
    if card and members > MOST_DETAILED_SITES:
        card = card.model_copy(update={"parts": [], "confusion": None})
    return site.model_copy(update={"card": card})


def conclude(
    learner: Learner, members: list[str], equations: Equations | None, evidence: Evidence
) -> Findings:
    sites = {peer: evidence.sites[peer] for peer in members if peer in evidence.sites}
    scored = {peer: site for peer, site in sites.items() if site.samples}
    card = table = None
    # Counts may be well formed, and yet of no possible rows.
    with suppress(ValueError, ArithmeticError):
        card = evidence.counts.scorecard(names_of(learner.spec)) if evidence.counts else None
    with suppress(ValueError, ArithmeticError):
        table = (
            equations.table(evidence.information) if equations and evidence.information else None
        )
    notes = [_metric_note(name, scored) for name in learner.metrics[:8] if scored]
    if learner.spec.class_weights:
        notes.append(
            "Class weights make the probabilities of the heavier classes higher than their true "
            "chances, and the losses are weighted too."
        )
    if equations:
        notes += _table_notes(learner, equations, table)
    return Findings(
        samples=sum(site.samples for site in sites.values()),
        scored_on=scored_on({peer: site.held_out for peer, site in scored.items()}),
        card=card,
        sites=sites,
        coefficients=table,
        notes=list(filter(None, notes)),
    )


def _metric_note(name: str, sites: dict[str, Site]) -> str:
    key, lacking = f"test_{name:.80}", [peer for peer in sites if name not in sites[peer].means]
    if len(lacking) == len(sites):
        return f"{key} is not defined on any site's rows."
    if len(sites) == 1:
        return ""
    more = f" and {len(lacking) - 5} more" * (len(lacking) > 5)
    return (
        f"{key} is the mean of the sites' own values, weighted by their rows; for a metric that "
        "is no mean over rows, that is not its value on the pooled rows."
    ) + f" It is not defined at {', '.join(lacking[:5])}{more}." * bool(lacking)


def _table_notes(learner: Learner, equations: Equations, table: Coefficients | None) -> list[str]:
    if (terms := equations.weights.size) > MOST_TERMS:
        return [f"There is no table of coefficients, as {terms:,} are more than {MOST_TERMS}."]
    if table is None:
        return []
    spec, notes = learner.spec, []
    if table.from_optimum > NEAR_OPTIMUM:
        notes.append(
            f"The coefficients are up to {table.from_optimum:.2g} standard errors from those of "
            "maximum likelihood; for those, set `batch_size: full`, with no budget or l2."
        )
    if spec.class_weights:
        notes.append(
            "The coefficients are those of the weighted likelihood, with robust standard errors. "
            "The weights shift the intercept."
        )
    if spec.people and sum(spec.people.values()) < 0.9 * sum(spec.samples.values()):
        notes.append("Standard errors take rows as independent, and here people have several.")
    return notes
