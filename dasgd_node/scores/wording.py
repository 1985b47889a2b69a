"""A scorecard as people read it."""

from dasgd_node.scores.estimates import Estimate, Estimates
from dasgd_node.scores.scorecard import Scorecard

NAMES = {
    "auroc": "AUROC",
    "baseline_accuracy": "baseline accuracy",
    "baseline_rmse": "RMSE of guessing the mean",
    "brier": "Brier score",
    "c_index": "C-index",
    "mae": "MAE",
    "r2": "R²",
    "rmse": "RMSE",
}
# By task, the most telling first.
LEADING = {
    "classes": ("auroc", "average_precision", "accuracy", "balanced_accuracy"),
    "labels": ("auroc", "average_precision", "accuracy"),
    "quantities": ("r2", "mae", "rmse"),
    "survival": ("c_index",),
    "anomalies": ("auroc", "average_precision"),
}
_PERCENTAGES = ("accuracy", "recall", "precision", "event_rate")
_IN_UNITS = ("mae", "rmse", "baseline_rmse")
# Of more classes than this, a terminal shows those that score worst.
MOST_LINES = 4


def name_of(key: str) -> str:
    return NAMES.get(key) or key.replace("_", " ")


def figure(key: str, value: float) -> str:
    if key in _IN_UNITS or abs(value) >= 1000:
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:.1%}" if key in _PERCENTAGES or key.endswith("accuracy") else f"{value:.3f}"


def with_interval(key: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    value, low, high = (figure(key, number) for _, number in estimate)
    return f"{value} ({low} to {high})"


def leading(card: Scorecard) -> list[str]:
    """The names of the scores that suit the task, the most telling first."""
    many = card.task == "classes" and len(card.parts) != 2
    order = ("accuracy", "balanced_accuracy", "auroc") if many else LEADING[card.task]
    # Errors in different units have no mean to speak of.
    left_out = _IN_UNITS if card.has_several_targets else ()
    return [key for key in order if key in card.scores and key not in left_out]


def lines(card: Scorecard, rows: str = "rows") -> list[str]:
    """For a terminal. `rows` says which they were, such as "held-out rows"."""
    if not card.samples and not card.scores:
        return [f"There were no {rows} to score.", *card.notes]
    parts = _parts(card) if len(card.parts) > 1 else []
    found = *overall(card), *parts, *map(printable, card.notes)
    return [heading(card, rows), *(f"  {line}" for line in found)]


def heading(card: Scorecard, rows: str) -> str:
    count = f"{'about ' * card.noisy}{card.samples:,}"
    return f"On {count} {rows}, with 95% intervals{' that allow for the noise' * card.noisy}:"


def overall(card: Scorecard) -> list[str]:
    """The scores that suit the task, the most telling first."""
    scores, keys, found = card.scores, leading(card), []
    if ranks := [key for key in keys if not key.endswith("accuracy")]:
        found.append(_listed(scores, ranks) + _scope(card))
    if card.task == "survival" and (rate := scores.get("event_rate")):
        found.append(f"{round(rate.value * card.samples):,} of them had the event")
    if "accuracy" in scores:
        place = 0 if keys[0] == "accuracy" else len(found)
        found.insert(place, _listed(scores, ["accuracy"]) + _baseline(card))
    return found


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _listed(scores: Estimates, keys: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"{name_of(k)} {with_interval(k, scores[k])}" for k in keys if k in scores)


def _scope(card: Scorecard) -> str:
    if card.task == "classes" and len(card.parts) == 2:
        return f", for '{printable(card.parts[1].name[:40])}'"
    parts = "targets" if card.task == "quantities" else card.task
    return f", averaged over {len(card.parts)} {parts}" * (len(card.parts) > 1)


def _baseline(card: Scorecard) -> str:
    if not (baseline := card.scores.get("baseline_accuracy")):
        return ""
    guess = "each label's commoner answer" if card.task == "labels" else "the commonest class"
    return f"; always guessing {guess} gives {figure('accuracy', baseline.value)}"


def _parts(card: Scorecard) -> list[str]:
    keys = ["r2", "mae"] if card.task == "quantities" else ["recall", "precision"]
    if card.task == "labels" and "auroc" in card.scores:
        keys.insert(0, "auroc")
    parts = [part for part in card.parts if keys[0] in part.scores]
    more = len(parts) - MOST_LINES
    if more > 0:
        parts = sorted(parts, key=lambda part: part.scores[keys[0]].value)[:MOST_LINES]
    found = [
        f"'{printable(part.name[:40])}' ({part.samples:,}): {_listed(part.scores, keys)}"
        for part in parts
    ]
    return found + [f"and {more} more, whose {name_of(keys[0])} is no lower"] * (more > 0)
