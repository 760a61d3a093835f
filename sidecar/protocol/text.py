"""Text that a caller chose, made safe to show."""


def escaped(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
