"""HTML for cards and panels. All text is escaped here, and takes the page's own colour."""

from collections.abc import Iterable
from html import escape

from tpukit.display import Card, Problem
from tpukit.widgets.style import BLUE, FONT, LINE, SEVERITY, WASH


def frame(title: str, body: str, *, aside: str = "") -> str:
    return (
        f'<div class="tpukit" style="font:13px/1.5 {FONT};max-width:760px;box-sizing:border-box;'
        f'padding:12px 16px;border:1px solid {LINE};border-radius:8px;overflow-wrap:anywhere">'
        '<div style="display:flex;flex-wrap:wrap;justify-content:space-between;gap:0 16px;'
        'align-items:baseline;margin-bottom:6px">'
        f'<b style="font-size:15px">{escape(title)}</b>{muted(aside)}</div>{body}</div>'
    )


def muted(text: str) -> str:
    return f'<span style="opacity:.72">{escape(text)}</span>'


def facts(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(
        f'<div style="display:flex;gap:12px"><span style="flex:none;width:7.5em;opacity:.72">'
        f"{escape(label)} </span><span>{escape(value)}</span></div>"
        for label, value in rows
    )
    return f"<div>{cells}</div>"


def problem(found: Problem) -> str:
    return (
        f'<div style="margin-top:8px;padding:6px 10px;background:{WASH};'
        f'border-left:3px solid {SEVERITY[found.severity]}"><b>{found.severity.capitalize()}.</b> '
        f"{escape(found.message)}<br>{escape(found.fix)}</div>"
    )


def card(described: Card) -> str:
    return frame(described.title, facts(described.rows) + "".join(map(problem, described.problems)))


def tiles(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(
        f'<div><div style="font-size:11px;opacity:.72">{escape(label)}</div>'
        f'<div style="font-size:15px;font-variant-numeric:tabular-nums">{escape(value)}</div></div>'
        for label, value in rows
    )
    return (
        '<div style="display:grid;grid-template-columns:repeat(auto-fill,minmax(118px,1fr));'
        f'gap:6px 12px;margin:8px 0">{cells}</div>'
    )


def bar(fraction: float, colour: str = BLUE) -> str:
    return (
        f'<div style="height:6px;border-radius:3px;background:{LINE};overflow:hidden">'
        f'<div style="height:6px;width:{min(fraction, 1):.1%};background:{colour}"></div></div>'
    )
