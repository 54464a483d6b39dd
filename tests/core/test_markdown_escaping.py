"""User-supplied text is rendered literally in Markdown, and reaches a shell unchanged."""

import html
import subprocess

import pytest
from markdown_it import MarkdownIt

from underglass.core.markdown import escape_text, format_markdown_table, quote_shell_argument

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])

pytestmark = pytest.mark.parametrize(
    "text",
    [
        "<img src=x> &amp; <!-- a -->",
        "![a](b) [c]: d *e* _f_ `g` ~~h~~ i_j",
        "a | b \\| c \\",
        "one\n\n# two\r\n    three\u2028four #",
        "one\n```\n# two",
        "1. item",
        "- item",
        "---",
        "> quote",
    ],
)


def test_escaped_text_renders_as_itself(text):
    expected = html.escape(" ".join(text.split()), quote=False)
    assert MARKDOWN.render(escape_text(text)) == f"<p>{expected}</p>\n"
    assert f"<td>{expected}</td>" in MARKDOWN.render(format_markdown_table(["Column"], [[text]]))


def test_quoted_argument_stays_in_its_code_block_and_reaches_the_shell_unchanged(text):
    command = f"printf %s {quote_shell_argument(text)}"
    assert [token.type for token in MARKDOWN.parse(f"```sh\n{command}\n```")] == ["fence"]
    assert "<" not in command
    assert subprocess.check_output(["bash", "-c", command]).decode() == text
