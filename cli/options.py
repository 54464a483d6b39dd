"""The options that several commands share, as annotated types, and the parsers of their values.

Typer derives an option's flag from the name of the parameter that has the type, unless the type names a flag.
"""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ..artifacts.roles import DEFAULT_PANEL, FACE_NETWORK, IMAGE_NETWORK
from ..core.geometry import CropOrigin, Region, Size
from ..export.choices import TARGETS

MAX_THREAD_COUNT = 256
PANEL_HELP = f"The name of a shipped panel, such as {DEFAULT_PANEL}, or the path of a panel directory."
PAIRS_HELP = "A directory with captures through the panel in LQ/ and references of the same scenes without it in HQ/."

# General options.

PanelOption = Annotated[str, Option("--panel", help=PANEL_HELP)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

# Inference.

Network = Annotated[str | None, Option(help="The name of the panel's network to run.", show_default=IMAGE_NETWORK)]
ModelFile = Annotated[
    Path | None,
    Option(
        help="A .tflite file from `underglass export`, of any precision and size, to run instead of the "
        "panel's own INT8 file."
    ),
]
RefineFaces = Annotated[
    bool | None,
    Option(
        "--faces/--no-faces",
        help=f"Detect faces after restoration, and refine each with the panel's face network, {FACE_NETWORK}.",
        show_default="on if it improved the panel's validation score",
    ),
]
FaceModels = Annotated[
    Path | None,
    Option(
        help="A directory with the face detector's model files or their wheel, so that nothing is downloaded.",
        show_default="$UNDERGLASS_FACE_MODELS, or else the user's cache directory",
    ),
]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_THREAD_COUNT,
        help="The number of inference threads.",
        show_default="OMP_NUM_THREADS, or all cores",
    ),
]

# How pixel values are interpreted.

_ENCODING_HELP = "The transfer function of the pixel values: linear in intensity, or sRGB gamma."
ImageEncoding = Annotated[
    Literal["linear", "srgb"] | None,
    Option(case_sensitive=False, help=_ENCODING_HELP, show_default="each file's color tags, or else the panel's"),
]
PanelEncoding = Annotated[
    Literal["linear", "srgb"] | None,
    Option(case_sensitive=False, help=_ENCODING_HELP, show_default="the files' color tags, or else the better fit"),
]
WhiteLevel = Annotated[
    float | None,
    Option(
        min=1e-6,
        help="The white level: the saturated value in 16-bit PNG and TIFF files and in .npy files, such as 1023 for "
        "10-bit data. DNG files ignore it.",
        show_default="what each file states",
    ),
]

# Which part of the sensor a frame shows.

WindowOption = Annotated[
    str | None,
    Option(
        metavar="X,Y|unknown",
        help="Treat the frame as an unscaled crop of the sensor whose top left corner is the sensor pixel X,Y, or "
        "whose position is unknown. The position selects the shading correction.",
    ),
]
RegionOption = Annotated[
    str | None,
    Option(
        metavar="X,Y,WxH|center",
        help="Treat the frame as this region of the sensor, in sensor pixels, resized to the frame's size, as after "
        "digital zoom. `center` is the largest centered region with the frame's aspect ratio.",
        show_default="center, for a video or a common camera aspect ratio",
    ),
]
Rotated = Annotated[
    Literal["cw", "ccw", "180", "no"] | None,
    Option(
        case_sensitive=False,
        help="How the stored pixels were rotated from the sensor's orientation: 90 degrees clockwise or "
        "counterclockwise, 180 degrees, or `no` for an unrotated crop that would be mistaken for a rotated frame. "
        "An EXIF orientation tag needs no option.",
    ),
]
Mirrored = Annotated[
    bool, Option("--mirrored", help="The stored pixels were flipped left to right after any rotation, as in a selfie.")
]

# Export and verification.

FrameSize = Annotated[
    str | None, Option(metavar="WxH", help="The model's input size in pixels.", show_default="the sensor's size")
]
VerificationPairs = Annotated[
    Path | None, Option(help="A directory of capture and reference pairs to verify on.", show_default="simulated pairs")
]
Targets = Annotated[
    list[str] | None,
    Option(
        metavar="|".join(TARGETS),
        help="Also verify the file for this processor, with LiteRT's GPU delegate or Qualcomm's Hexagon NPU tools on "
        "this machine. The CPU is always verified. Repeatable.",
        show_default="cpu",
    ),
]

# Calibration and training.

CleanDirectories = Annotated[
    list[Path] | None,
    Option(help="A directory of clean images from any camera, from which captures are simulated. Repeatable."),
]
FaceDirectories = Annotated[
    list[Path] | None,
    Option(
        help="A directory of clean faces, aligned as in the FFHQ dataset, to train a face network on. Other networks "
        "treat it as --clean. Repeatable."
    ),
]
ReferenceDirectories = Annotated[
    list[Path] | None,
    Option(
        help="A directory of full frames from the same camera without the panel, from which captures are simulated. "
        "They need no matching captures. Repeatable."
    ),
]
TrainingPairs = Annotated[Path | None, Option(help="A directory of real capture and reference pairs to train on.")]
ValidationPairs = Annotated[
    Path | None, Option(help="A directory of capture and reference pairs that are scored but never fitted.")
]
Credit = Annotated[str, Option(help="The origin and licence of the images, as text for the model card.")]
Licence = Annotated[
    str | None,
    Option(
        help="The licence of the new panel, as text that is stored in all its weights and exported files. "
        "Research-only terms inherited from a shipped panel override it."
    ),
]
Steps = Annotated[
    int | None,
    Option(min=0, help="Stop after this many optimizer steps. --steps and --minutes each replace the default budget."),
]
Minutes = Annotated[
    float | None,
    Option(min=0.001, help="Stop after this many minutes. With --steps too, the run ends at whichever comes first."),
]
WeightsOutput = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        help="The panel directory that receives the weights. A new one gets a copy of the panel model. It is required "
        "for a shipped panel.",
        show_default="the directory of --panel",
    ),
]
RecipeSettings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override one key of the recipe, as in optimizer.learning_rate=1e-3. Repeatable.",
    ),
]
RunDirectory = Annotated[
    Path | None,
    Option(help="The directory for the checkpoint and the TensorBoard logs.", show_default="a subdirectory of runs/"),
]


def parse_size(text: str | None) -> Size | None:
    """Return the size that `text` gives as WxH, or None if the option is absent."""
    return Size.parse(text) if text else None


def parse_window(text: str | None) -> CropOrigin | None:
    """Return the crop origin that `text`, the value of --window, gives. Raise `BadParameter` if it is malformed."""
    if text is None:
        return None
    if text.strip().lower() == "unknown":
        return "unknown"
    match = re.fullmatch(r"\s*(\d{1,9})\s*,\s*(\d{1,9})\s*", text)
    if not match:
        raise typer.BadParameter(f"got {text!r}, expected X,Y, such as 256,128, or unknown", param_hint="--window")
    return int(match[1]), int(match[2])


def parse_region(text: str | None) -> Region | None:
    """Return the sensor region that `text`, the value of --region, gives. Raise `BadParameter` if it is malformed."""
    if text is None:
        return None
    if text.strip().lower() in ("center", "centre"):
        return "center"
    match = re.fullmatch(r"\s*(\d{1,9})\s*,\s*(\d{1,9})\s*,\s*(\d{1,9})\s*[,xX\u00d7]\s*(\d{1,9})\s*", text)
    if not match:
        raise typer.BadParameter(
            f"got {text!r}, expected X,Y,WxH, such as 512,224,1024x576, or center", param_hint="--region"
        )
    return int(match[1]), int(match[2]), int(match[3]), int(match[4])
