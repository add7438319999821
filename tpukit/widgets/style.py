"""One visual language. Every colour reads on white and on black, and to colour-blind eyes."""

BLUE = "#2f86d6"
ORANGE = "#d97a00"
GREEN = "#1a9c7b"
RED = "#d6455d"
INK = "#7b7b7b"
"""Text in pictures, which cannot know the theme behind them."""
LINE = "rgba(128,128,128,.28)"
WASH = "rgba(128,128,128,.09)"
SEVERITY = {"error": RED, "warning": ORANGE, "note": INK}
FONT = "system-ui,-apple-system,'Segoe UI',Roboto,sans-serif"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
