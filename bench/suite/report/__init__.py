"""Render a benchmark results file: `markdown` fills `template.md` with the `tables`, and `chart` draws the SVG."""
