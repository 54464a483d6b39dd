"""The `export` commands: one for each file format, and `table`, which compares all formats."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..artifacts.roles import DEFAULT_EXPORT_NETWORKS, DEFAULT_PANEL
from ..export.choices import FORMAT_SPECS, PRECISION_DESCRIPTIONS, FormatSpec
from . import options
from .output import exit_on_errors, print_json, track_progress
from .verification_output import format_export_errors, format_verification_errors, print_verifications

app = typer.Typer(help="Export a panel's networks to a deployment format, and verify each file against PyTorch.")


def _register_format_command(format_name: str, spec: FormatSpec) -> None:
    precision_legend = "; ".join(f"{name} has {PRECISION_DESCRIPTIONS[name]}" for name in spec.precisions)

    def run_export(
        panel: Annotated[
            list[str] | None, Option(help=f"{options.PANEL_HELP} Repeatable.", show_default=DEFAULT_PANEL)
        ] = None,
        network: Annotated[
            list[str] | None,
            Option(help="A network to export. Repeatable.", show_default=", ".join(DEFAULT_EXPORT_NETWORKS)),
        ] = None,
        precision: Annotated[
            list[str] | None,
            Option(
                metavar="|".join(spec.precisions),
                help=f"A precision to export: {precision_legend}. Repeatable.",
                show_default=", ".join(spec.default_precisions),
            ),
        ] = None,
        size: options.FrameSize = None,
        window: options.WindowOption = None,
        region: options.RegionOption = None,
        output: Annotated[Path, Option("--output", "-o", help="The directory for files and reports.")] = Path("out"),
        pairs: options.VerificationPairs = None,
        white: options.WhiteLevel = None,
        target: options.Targets = None,
        overwrite: options.Overwrite = False,
        json: options.Json = False,
    ) -> None:
        frame_size = options.parse_size(size)
        from ..export import exporter

        export_function = getattr(exporter, f"export_{format_name}")
        with track_progress("Exporting") as on_progress:
            results = export_function(
                panel or [DEFAULT_PANEL],
                networks=network or (),
                precisions=precision or (),
                size=frame_size,
                window=options.parse_window(window),
                region=options.parse_region(region),
                output=output,
                pairs=pairs,
                white=white,
                targets=target or (),
                overwrite=overwrite,
                on_progress=on_progress,
            )
        if json:
            print_json(results)
        else:
            print_verifications(results)
            print(f"Each file's report is beside it, as in {results[0].report}")
        exit_on_errors(format_export_errors(results))

    help_text = (
        f"Export networks as {spec.title} files ({spec.suffix}).\n\n"
        "There is one file for each panel, network and precision. Each is run and compared with PyTorch, as in "
        "`verify`, and is written only if it passes."
    )
    app.command(format_name, help=help_text)(run_export)


def run_table(
    panel: options.PanelOption = DEFAULT_PANEL,
    network: Annotated[
        list[str] | None, Option(help="A network to include. Repeatable.", show_default="all of the panel's")
    ] = None,
    size: options.FrameSize = None,
    json: options.Json = False,
) -> None:
    """Compare all formats and precisions in a Markdown table, without keeping any file.

    Each row gives a file's size, its PSNR loss against PyTorch, and how many of its operators each accelerator runs.
    """
    frame_size = options.parse_size(size)
    from ..core.markdown import format_markdown_table
    from ..workflows.export_table import EXPORT_TABLE_COLUMNS, build_export_table

    with track_progress("Verifying") as on_progress:
        rows = build_export_table(panel, networks=network or (), size=frame_size, on_progress=on_progress)
    if json:
        print_json(rows)
    else:
        print(format_markdown_table(EXPORT_TABLE_COLUMNS, [row.cells for row in rows], escape=False))
    exit_on_errors(format_verification_errors([row.result for row in rows]))


for _format_name, _spec in FORMAT_SPECS.items():
    _register_format_command(_format_name, _spec)
app.command("table")(run_table)
