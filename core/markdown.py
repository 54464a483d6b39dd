"""Markdown text, tables and shell arguments in which user-supplied text is never interpreted as markup."""

import html
import re
import shlex
from collections.abc import Iterable, Sequence
from os import fsencode

_INLINE_MARKUP_PATTERN = re.compile(r"[\\`*\[\]|~#${]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKER_PATTERN = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=:]))")
_HTML_CHARACTER_PATTERN = re.compile(r"[<>&]")


def escape_text(text: str) -> str:
    """Return `text` as one line that is neither Markdown nor HTML markup."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    line = " ".join(printable_text.split())
    line = _INLINE_MARKUP_PATTERN.sub(r"\\\g<0>", line)
    line = _BLOCK_MARKER_PATTERN.sub(r"\g<1>\\", line)
    return html.escape(line, quote=False)


def format_markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, escape: bool = True) -> str:
    """Return a GitHub-flavoured Markdown table, without a final line break.

    Args:
        columns: The column headings, as Markdown.
        rows: One value per column in each row. A float is written with two decimals.
        escape: Whether to escape the cells with `escape_text`. Pass False if they are Markdown already.
    """
    # Imported here, since it would add to the start-up time of every command.
    from tabulate import tabulate

    cells = [[_format_cell(value, escape) for value in row] for row in rows]
    # Without alignment, one long cell does not pad every other row.
    return tabulate(cells, headers=columns, tablefmt="github", stralign=None, disable_numparse=True)


def quote_shell_argument(argument: str) -> str:
    """Return `argument` quoted for a shell, in a form that is safe inside a Markdown code block."""
    if argument.isprintable() and not _HTML_CHARACTER_PATTERN.search(argument):
        return shlex.quote(argument)
    # A code block has no escapes of its own, and a line break would end it. The shell's `$'...'` has them.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in fsencode(argument)) + "'"


def _format_cell(value: object, escape: bool) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return escape_text(str(value)) if escape else str(value)
