"""The `bundle` command, which writes the assets of the Android demo app."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..artifacts.roles import DEFAULT_BUNDLE_PANELS
from . import options
from .output import print_json, print_table, track_progress


def run_bundle(
    output: Annotated[Path, Option("--output", "-o", help="The app's assets directory to write.")],
    panel: Annotated[
        list[str] | None,
        Option(help=f"{options.PANEL_HELP} Repeatable.", show_default=", ".join(DEFAULT_BUNDLE_PANELS)),
    ] = None,
    json: options.Json = False,
) -> None:
    """Write panels' INT8 models and their catalog as assets for the Android demo app.

    `make apk` runs this command. It reads the INT8 files that `quantize` or `pack` wrote into each panel directory,
    exports its degradation network, and does not change the panels.
    """
    from ..workflows.android_bundle import bundle_panels

    with track_progress("Bundling") as on_progress:
        bundled_panels = bundle_panels(panel or (), output=output, on_progress=on_progress)
    if json:
        print_json(bundled_panels)
        return
    rows = [
        (bundled_panel.name, role, model.network, model.size)
        for bundled_panel in bundled_panels
        for role, model in bundled_panel.models.items()
    ]
    print_table(("Panel", "Role", "Network", "Size"), rows)
