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


PALETTE = (BLUE, ORANGE, GREEN, "#b666c8", RED, INK)
DASHES = ((), (6, 3), (2, 3), (8, 3, 2, 3))
"""Runs differ by dash as well as by colour."""

SHEET = f"""
.tpukit-panel{{max-width:760px;box-sizing:border-box;padding:12px 16px;border:1px solid {LINE};
border-radius:8px;font:13px/1.5 {FONT}}}
.tpukit-panel .widget-html,.tpukit-panel .widget-html-content{{line-height:1.5;min-width:0;
font-size:13px;overflow-wrap:anywhere}}
.tpukit-panel .widget-box,.tpukit-panel .widget-vbox{{overflow:visible}}
.tpukit-panel .tpukit-row{{flex-flow:row wrap;gap:4px 8px;align-items:center;margin:4px 0}}
.tpukit-panel .tpukit-row>*{{margin:0}}
.tpukit-panel .widget-button,.tpukit-panel .widget-upload{{padding:0 12px;border-radius:5px;
background:{WASH};border:1px solid {LINE};line-height:26px;box-shadow:none}}
.tpukit-panel .widget-button.tpukit-main{{background:#1f6fba;border-color:#1f6fba;color:#fff}}
.tpukit-panel select,.tpukit-panel input{{border-radius:5px}}
.tpukit-panel .widget-tab>.widget-tab-contents{{border:0;border-top:1px solid {LINE};
padding:10px 0 0;background:none;overflow:visible}}
.tpukit-panel .widget-tab{{margin:0}}
.tpukit-panel table{{border-collapse:collapse;font-variant-numeric:tabular-nums}}
"""
