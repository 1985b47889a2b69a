"""A study's finished runs, by case."""

from dataclasses import dataclass, field

from dasgd_node.launch.comparison.results import Result
from dasgd_node.report.runs import Run, load_run
from scripts.paper.optimum import Optima


@dataclass
class Outcome:
    """One case, over its seeds. A run that diverged counts in `results` alone."""

    results: list[Result] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    # On Mushrooms, from each saved model to the optimum.
    distances: list[float] = field(default_factory=list)


# By study, then by the case's label.
Outcomes = dict[str, dict[str, Outcome]]


def collect(results: dict[str, list[Result]]) -> Outcomes:
    optima, outcomes = Optima(), {}
    for study, found in results.items():
        outcomes[study] = {result.case.label: Outcome() for result in found}
        for result in found:
            outcome = outcomes[study][result.case.label]
            outcome.results.append(result)
            if result.state == "finished":
                outcome.runs.append(load_run(result.folder))
                if result.case.topology.data.name == "mushrooms":
                    outcome.distances.append(optima.distance(result))
    return outcomes


def series(cases: dict[str, Outcome]) -> dict[str, dict[int, Outcome]]:
    """Cases with labels such as `paper 128`, by method and then by number."""
    methods: dict[str, dict[int, Outcome]] = {}
    for label, outcome in cases.items():
        method, number = label.split()
        methods.setdefault(method, {})[int(number)] = outcome
    return methods
