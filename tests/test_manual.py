"""The manual agrees with the code: generated pages, links, commands and named source files."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer.main

from underglass.cli import app

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PAGE_NAMES = [str(page.relative_to(ROOT)) for page in PAGES]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["render_pages"]()
    assert len(pages) == 3
    for path, text in pages.items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale; run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=PAGE_NAMES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in list_anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=PAGE_NAMES)
def test_named_source_files_exist(page):
    for relative_path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text("utf-8")):
        assert (ROOT / relative_path).is_file()


def test_example_commands_use_existing_options():
    command_lines = [
        line for page in PAGES for line in re.findall(r"^ {4}underglass (.+)$", page.read_text("utf-8"), re.MULTILINE)
    ]
    assert command_lines
    for command_line in command_lines:
        arguments = shlex.split(command_line, comments=True)
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {argument for argument in arguments if argument.startswith("-")} <= options, command_line
