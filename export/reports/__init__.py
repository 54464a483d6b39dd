"""Reports as JSON and as self-contained HTML.

`html` renders the Jinja templates and embeds images. `verification` writes the report on an exported file.
"""
