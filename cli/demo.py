"""The `demo` command, which needs no input files."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..artifacts.roles import DEFAULT_PANEL
from . import options
from .output import print_json


def run_demo(
    panel: options.PanelOption = DEFAULT_PANEL,
    model: options.ModelFile = None,
    output: Annotated[Path, Option("--output", "-o", help="The image file to write.")] = Path("out/demo.png"),
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Simulate a capture of a sample scene, restore it, and write a before-and-after image."""
    from ..workflows.demo import write_demo_image

    result = write_demo_image(output, panel=panel, model=model, overwrite=overwrite)
    if json:
        print_json(result)
        return
    print(f"Simulated capture {result.capture_psnr:.2f} dB, restored {result.restored_psnr:.2f} dB: see {result.path}")
