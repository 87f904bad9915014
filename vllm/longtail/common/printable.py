"""Make text from a user's files or another program safe to print."""


def printable(text: str) -> str:
    """One line on which the text cannot act as terminal commands."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
