"""Figures as text, and lines of them as a Markdown table."""

Cells = dict[str, object]

seconds = "{:.1f}".format
times = "{:.2f}x".format
percent = "{:.2%}".format


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f}"


def markdown(lines: list[Cells]) -> str:
    """The keys are the headings."""
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    body = [[str(line.get(heading, "")) for heading in headings] for line in lines]
    table = [headings, ["---"] * len(headings), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)
