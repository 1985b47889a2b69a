"""Text from peers, on its way to a terminal."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
