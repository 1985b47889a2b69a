"""Figures and text as people read them, on a terminal or on a page."""

from collections.abc import Mapping
from typing import Any

ENDINGS = {
    "converged": "converged",
    "budget": "used its budget",
    "stopped": "stopped on request",
    "stalled": "stopped making progress",
}
# By a verdict that is no success: what the model is no better than, and what to look at.
SHORTFALLS = {
    "no_better_than_guessing": (
        "guessing",
        "Check that the inputs say something of the targets, or train for longer",
    ),
    "no_better_than_start": (
        "it began",
        "Check that the loss depends on the trained weights, and that there is more to learn",
    ),
}
# The most telling first.
SCORES = ("test_accuracy", "test_metric", "test_loss")


def size(count: float) -> str:
    """Bytes for people."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def amount(key: str, value: float | None) -> str:
    """A value of metrics.jsonl or summary.json, with its unit."""
    if value is None:
        return "-"
    if key.endswith("accuracy"):
        return f"{value:.2%}"
    if key.endswith("seconds"):
        return duration(value)
    if key == "epsilon":
        return f"{value:.3g}"
    if key == "bytes_sent":
        return size(value)
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"


def score(scores: Mapping[str, Any]) -> str:
    """The most telling of the network's scores."""
    key = next((key for key in SCORES if scores.get(key) is not None), None)
    return f"{key.replace('_', ' ')} {amount(key, scores[key])}" if key else ""


def ending(stop_reason: str, verdict: str | None) -> str:
    """What completes "The run ...". One that has learnt nothing is never said to have converged."""
    if verdict in SHORTFALLS:
        return f"ended no better than {SHORTFALLS[verdict][0]}"
    return ENDINGS.get(stop_reason, "finished")


def shortfall(verdict: str | None, bar: Mapping[str, float] | None, noisy: bool) -> str:
    """Sentences on a run that has learnt nothing, or else none."""
    if verdict not in SHORTFALLS:
        return ""
    rival = "Guessing gives" if verdict == "no_better_than_guessing" else "It began with"
    figures = [
        f"{key.replace('_', ' ')} {amount(key, v)}" for key, v in sorted((bar or {}).items())
    ]
    doubt = " The noise in the scores may hide a gain." * noisy
    return f"{rival} {' and '.join(figures)}.{doubt} {SHORTFALLS[verdict][1]}."


def privacy_spent(epsilon: float, delta: float, tally: Mapping[str, Any] | None) -> str:
    """A sentence on what a run has spent, and on the tally if that covers other runs too."""
    text = f"It spent epsilon {epsilon:.3g} at delta {delta:g}"
    if tally and tally["runs"] > 1:
        text += (
            f"; the tally of {tally['runs']} runs on this data is epsilon {tally['epsilon']:.3g}"
        )
    return f"{text}."


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
