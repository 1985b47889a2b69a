"""The report on one run."""

from collections import Counter
from collections.abc import Iterator

from dasgd_node.report.closing import headline_scores, rows_of, score_lines, suspicion
from dasgd_node.report.curves import curve_charts
from dasgd_node.report.faults import NAMES, Incident, incidents
from dasgd_node.report.graph import graph_chart
from dasgd_node.report.lanes import seconds_spent, time_split, timeline
from dasgd_node.report.nodes import NodeRecord
from dasgd_node.report.page import Page, Table, Tone
from dasgd_node.report.runs import Run
from dasgd_node.report.score_charts import score_charts
from dasgd_node.report.score_tables import score_tables
from dasgd_node.report.style import name_of
from dasgd_node.report.wording import (
    SCORES,
    amount,
    counted,
    ending,
    listed,
    privacy_spent,
    shortfall,
)
from dasgd_node.scores import wording
from dasgd_node.scores.findings import Findings

MAX_EVENTS = 500
_FAILURES: dict[str, tuple[str, Tone]] = {
    "unfinished": ("has not finished", "doubtful"),
    "interrupted": ("was interrupted", "doubtful"),
    "no_quorum": ("ran short of peers", "bad"),
    "diverged": ("diverged", "bad"),
}


def run_report(run: Run) -> Page:
    happened = incidents(run)
    charts = [
        *curve_charts(run, happened),
        time_split(run),
        timeline(run, happened),
        graph_chart(run),
    ]
    tone: Tone
    warning, findings = "", run.findings
    card = findings.card if findings else None
    doubt = suspicion(findings, run.score_files) if findings else ""
    if run.finished and (summary := run.furthest.summary):
        warning = shortfall(summary.verdict, summary.compared_with, run.epsilon is not None)
        ended = ending(run.state, summary.verdict)
        tone = "bad" if warning else "doubtful" if doubt else "good"
        headline = ": ".join(
            filter(None, [f"The run {ended}", headline_scores(run.scores, findings)])
        )
        headline += " (a noisy estimate)" * bool(run.scores and run.epsilon is not None)
    else:
        ended, tone = _FAILURES.get(run.state, ("failed", "bad"))
        headline = f"The run {ended}"
    latest = "{}" if run.finished else "Latest {}"
    totals = {
        **{latest.format(name_of(k)).capitalize(): amount(k, v) for k, v in run.scores.items()},
        **({} if run.epsilon is None else {"Epsilon": amount("epsilon", run.epsilon)}),
        "Iterations": f"{run.furthest.iterations:,}",
        "Epochs": amount("epochs", run.epochs),
        "Time": amount("seconds", run.seconds),
        "Sent": amount("bytes_sent", run.bytes_sent),
    }
    return Page(
        tone,
        headline,
        [
            *filter(None, [warning, doubt]),
            *(_scored(findings) if findings else ()),
            *_course(run, happened),
            *_privacy(run),
            *_caveats(run),
        ],
        [*(score_tables(run, findings) if findings else ()), _node_table(run)],
        [chart for chart in charts if chart],
        [table for table in (_event_table(happened), _settings_table(run)) if table.rows],
        totals,
        list(score_charts(card)) if card else [],
    )


def _scored(findings: Findings) -> Iterator[str]:
    if card := findings.card:
        yield f"{wording.heading(card, rows_of(findings))} {'; '.join(wording.overall(card))}."
        yield from card.notes
    else:
        yield from score_lines(findings)
    yield from findings.notes


def _course(run: Run, happened: list[Incident]) -> Iterator[str]:
    method = f" the {name} method" if (name := run.settings.get("algorithm.name")) else ""
    settling = (
        "" if run.settled_from is None else f" Settling began at iteration {run.settled_from:,}."
    )
    yield (
        f"{counted(len(run.peers), 'peer')} ran{method} for "
        f"{counted(run.furthest.iterations, 'iteration')}.{settling}"
    )
    summary = run.furthest.summary
    if summary is None:
        yield "It is still going, or it was killed, and then the same command resumes it."
    errors: dict[str, list[str]] = {}
    for node in run.nodes:
        if (
            node.summary
            and node.summary.error
            and (node.state != "interrupted" or node.state == run.state)
        ):
            errors.setdefault(node.summary.error, []).append(node.id)
    for error, peers in list(errors.items())[:5]:
        yield f"{listed(peers)}: {error}"
    if happened:
        yield f"Events: {'; '.join(_tally(happened))}."
    if summary and summary.finished and summary.missing:
        yield f"Missing at the end: {listed(summary.missing)}."


def _privacy(run: Run) -> Iterator[str]:
    if run.epsilon is None:
        return
    if (summary := run.furthest.summary) and summary.delta:
        tallies = [node.summary.tally for node in run.nodes if node.summary and node.summary.tally]
        tally = max(tallies, key=lambda tally: tally.epsilon, default=None)
        yield privacy_spent(run.epsilon, summary.delta, tally.model_dump() if tally else None)
    else:
        yield f"It has spent at most epsilon {amount('epsilon', run.epsilon)} so far."
    if run.finished and not run.scores:
        yield "The network released no score."
    yield (
        "Each node's own losses and scores on this page are exact, and epsilon does not cover "
        "them. Show the page only to those who may see these sites' data."
    )


def _tally(happened: list[Incident]) -> Iterator[str]:
    for kind, count in Counter(incident.kind for incident in happened).items():
        peers = list(dict.fromkeys(peer for i in happened if i.kind == kind for peer in i.peers))
        yield f"{count} {NAMES.get(kind, kind)}" + (f" ({listed(peers, 4)})" if peers else "")


def _caveats(run: Run) -> Iterator[str]:
    here = {node.id for node in run.nodes}
    if absent := [peer for peer in run.peers if peer not in here]:
        yield (
            f"There is no folder here for {listed(absent)}. Scores are the whole network's, "
            f"while time and bytes cover {counted(len(here), 'node')}."
        )
    if torn := sum(node.torn_events for node in run.nodes):
        yield f"{counted(torn, 'line')} of events.jsonl could not be read."
    yield from run.furthest.caveats


def _node_table(run: Run) -> Table:
    own = (key for key in SCORES if run.furthest.last(f"local_{key}") is not None)
    key = next(iter(run.scores), None) or next(own, "test_loss")
    rows = [
        {
            "Node": node.id,
            "State": node.state.replace("_", " "),
            "Iteration": f"{node.iterations:,}",
            f"Own {name_of(key).lower()}": amount(key, node.last(f"local_{key}")),
            "Batch loss": amount("loss", node.last("loss")),
            "Stepsize": amount("stepsize", node.last("stepsize")),
            "Time": amount("seconds", node.last("seconds")),
            **_shares(node),
            "Sent": amount("bytes_sent", node.last("bytes_sent")),
            "Device": str(getattr(node.summary, "device", "-")),
        }
        for node in run.nodes
    ]
    headings = [heading for heading in rows[0] if any(row[heading] != "-" for row in rows)]
    cells = [[row[heading] for heading in headings] for row in rows]
    return Table("Nodes", headings, cells, ("Node", "State", "Device"), "Each node's last values.")


def _shares(node: NodeRecord) -> dict[str, str]:
    parts = seconds_spent(node)
    shares = [f"{part / sum(parts):.0%}" for part in parts] if parts and sum(parts) else ["-"] * 2
    return {"Gradient": shares[0], "Waiting": shares[1]}


def _event_table(happened: list[Incident]) -> Table:
    rows = [
        [f"{i.iteration:,}", NAMES.get(i.kind, i.kind), listed(i.witnesses, 4), i.message]
        for i in happened[:MAX_EVENTS]
    ]
    caption = f"The first {MAX_EVENTS} of {len(happened):,}." if happened[MAX_EVENTS:] else ""
    words = ("Event", "Seen by", "Message")
    return Table("Events", ["Iteration", *words], rows, words, caption)


def _settings_table(run: Run) -> Table:
    rows = [
        [key, str(value)]
        for key, value in run.settings.items()
        # The others are digests of the graph.
        if "." in key
    ]
    return Table("Settings", ["Key", "Value"], rows, ("Key", "Value"))
