"""Makes names that were read from files safe to print."""


def printable(text: str) -> str:
    """Replace each control or invisible character in ``text`` with its escape sequence."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
