"""Text from the bytes of a file, in the encodings that editors and spreadsheets save."""

import codecs
import re

from tpukit.errors import Error

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# What other encodings look like when read as Windows-1252: runs of accents, signs inside words,
# and the pairs that UTF-8 leaves in a file that mixes the two.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0]{4}|[a-z][ƒ‚„†‡ˆ‰Š‹ŒŽ˜›ŸÀ-Þ¡-¬¯¶¸¼-¿]|[a-z][¹³][a-z]|[ÂÃ][\x80-\xbf]"
    r"|[A-Z][ƒ‚„†‡ˆ‰Š‹ŒŽ˜›Ÿ][a-z]"
)


def decode_text(name: str, content: bytes, encoding: str | None) -> str:
    """UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised; any other has to be named."""
    chosen = encoding or _marked(content)
    try:
        text = content.decode(chosen or "utf-8")
    except LookupError:
        raise Error(f'encoding={encoding!r} is unknown. Name one such as "cp1251".') from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        if chosen:
            raise Error(
                f"{name}, line {line} is not {chosen} text. Pass the encoding= that it was saved "
                "in, or save it again as UTF-8."
            ) from None
        text = _western(name, content, line)
    if "\0" in text:
        raise Error(f"{name} holds binary data, not text. Check the file, or pass encoding=.")
    return text.lstrip("\ufeff")


def _marked(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    head = content[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _western(name: str, content: bytes, line: int) -> str:
    text = content.decode("cp1252", "replace")
    if "\0" in text or not (odd := re.search("\ufffd", text) or _NOT_WESTERN.search(text)):
        return text
    near = text[max(0, odd.start() - 8) : odd.end() + 8]
    raise Error(
        f"{name} is not UTF-8 (see line {line}), and as Windows-1252 it would read {near!r}. Save "
        'it again as UTF-8, or pass its encoding=, such as "cp1252", "cp1251" or "shift_jis".'
    )
