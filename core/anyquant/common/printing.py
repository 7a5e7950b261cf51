"""Shows names from files as plain text."""


def printable(text: str) -> str:
    """``text`` with each control or invisible character spelled as its escape sequence."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
