"""The `calibrate` command, which fits a panel model or writes the calibration charts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from ..core.geometry import Size
from . import options, psf_options
from .licence_output import print_terms
from .output import print_json, print_table, track_progress

if TYPE_CHECKING:
    from ..artifacts.panel import Panel


def run_calibrate(
    pairs: Annotated[Path | None, Argument(help=f"{options.PAIRS_HELP} They must show the full sensor.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The panel directory to create.")] = None,
    charts: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Instead of calibrating, write test charts into this directory, to show on a monitor and photograph "
            "as PAIRS.",
        ),
    ] = None,
    size: Annotated[str, Option(metavar="WxH", help="With --charts, the monitor's size in pixels.")] = "3840x2160",
    encoding: options.PanelEncoding = None,
    white: options.WhiteLevel = None,
    validation: options.ValidationPairs = None,
    steps: options.Steps = None,
    minutes: options.Minutes = None,
    credit: options.Credit = "",
    licence: options.Licence = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    psf: psf_options.PsfFiles = None,
    psf_position: psf_options.PsfPositions = None,
    center_psf: psf_options.CenterPsf = False,
    aperture: psf_options.ApertureFile = None,
    pitch: psf_options.Pitch = None,
    focal_length: psf_options.FocalLength = None,
    f_number: psf_options.FNumber = None,
    pixel_size: psf_options.PixelSize = None,
    wavelengths: psf_options.Wavelengths = None,
    bandwidth: psf_options.Bandwidth = None,
    sensor: psf_options.SensorSize = None,
    transmittance: psf_options.Transmittance = None,
    full_well: psf_options.FullWell = None,
    read_noise: psf_options.ReadNoise = None,
) -> None:
    """Fit a physical model of a panel's blur, glare, shading and noise to pairs of images.

    With --psf or --aperture, the model starts from that point spread function (PSF), and needs no pairs. The result is
    a new panel directory, for which `train` can simulate captures. Repeat the command to resume an interrupted run.
    """
    camera = psf_options.PsfOptions(
        psf=psf,
        psf_position=psf_position,
        center_psf=center_psf,
        aperture=aperture,
        pitch=pitch,
        focal_length=focal_length,
        f_number=f_number,
        pixel_size=pixel_size,
        wavelengths=wavelengths,
        bandwidth=bandwidth,
        sensor=sensor,
        transmittance=transmittance,
        full_well=full_well,
        read_noise=read_noise,
    ).parse_camera()
    if charts is not None:
        if pairs is not None or output is not None or camera is not None:
            raise BadParameter(
                "it takes neither PAIRS nor -o, nor a PSF; photograph the charts first", param_hint="--charts"
            )
        _write_charts(charts, Size.parse(size), overwrite, json)
        return
    if (pairs is None and camera is None) or output is None:
        raise BadParameter("expected PAIRS, --psf or --aperture, and a panel directory as -o, or else --charts DIR")
    from ..calibration.calibrate import calibrate

    with track_progress("Calibrating") as on_progress:
        panel = calibrate(
            pairs,
            output,
            camera=camera,
            encoding=encoding,
            white=white,
            validation=validation,
            steps=steps,
            minutes=minutes,
            credit=credit,
            licences=[licence] if licence else [],
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if json:
        _print_fit_json(panel, output)
    else:
        _print_fit_table(panel, output)


def _print_fit_json(panel: "Panel", output_directory: Path) -> None:
    header = panel.model_header
    summary = {
        "panel": output_directory,
        "sensor": str(panel.sensor),
        "encoding": panel.encoding,
        "fitted": header.fit.fitted,
        "unseen": header.fit.unseen,
        "datasets": header.get_datasets(),
        "licences": header.licences,
        "psf": header.psf,
    }
    print_json(summary)


def _print_fit_table(panel: "Panel", output_directory: Path) -> None:
    from ..artifacts.model_card import get_fit_rows
    from ..calibration.calibrate import FIGURE_FILE

    remark = "No pairs were given, so the model is not checked against any capture."
    if rows := get_fit_rows(panel):
        print_table(("Pair", "Use", "Reference dB", "Model dB", "Model, low-pass dB"), rows)
        remark = "PSNR against the capture."
    figure_path = output_directory / FIGURE_FILE
    print(f"{remark} Wrote a {panel.sensor} {panel.encoding} panel; see {figure_path}")
    print_terms(output_directory, panel.model_header.get_datasets(), panel.model_header.licences)


def _write_charts(output_directory: Path, monitor_size: Size, overwrite: bool, as_json: bool) -> None:
    from ..calibration.charts import write_charts

    paths = write_charts(output_directory, size=monitor_size, overwrite=overwrite)
    if as_json:
        print_json({"charts": paths})
        return
    print(
        f"Wrote {len(paths)} charts to {output_directory}.",
        "In a dark room, show each on a monitor that fills the camera's frame.",
        "Fix the camera, and lock its focus, white balance and exposure so that the bright chart does not clip.",
        "Photograph each through the panel into pairs/LQ and without it into pairs/HQ.",
        "Then run `underglass adapt pairs -o PANEL`.",
        sep="\n",
    )
