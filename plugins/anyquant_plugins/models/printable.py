"""Makes sizes easy to read, and names that were read from files safe to print."""


def printable(text: str) -> str:
    """Replace each control or invisible character in ``text`` with its escape sequence."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"
