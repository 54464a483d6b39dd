"""Training recipes: the network to train, the data mixture, the loss, the optimizer and the budget.

A recipe is a TOML file whose tables and keys are the structs and fields below. Only `network` and `budget` are
required, and an unknown key is an error. The manual's recipe reference is generated from the fields' docstrings.
"""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from ..artifacts.migrations import migrate_recipe, migrate_setting, parse_setting
from ..artifacts.roles import PHYSICS_METHOD
from ..core.budget import Budget
from ..core.errors import RecipeError
from ..core.files import StrPath

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

UnitFloat = Annotated[float, Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1000)]
LossWeight = Annotated[float, Meta(ge=0, le=1000)]
AdamBeta = Annotated[float, Meta(ge=0, lt=1)]
FrameScale = Annotated[float, Meta(ge=0.125, le=4)]
SceneFactor = Annotated[float, Meta(ge=0.25, le=16)]


class ConfigSection(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable table of a recipe that rejects unknown keys."""


class DataConfig(ConfigSection, frozen=True):
    """The `[data]` table: how batches are mixed from real pairs and simulated captures.

    Batches hold full frames, unless `crop_sizes` is set or the network has a fixed input size.
    """

    batch_megapixels: PositiveFloat = 4.2
    """Batch size per process, in megapixels. A batch has as many frames or crops as fit in it, and at least one."""
    window_megapixels: Annotated[float, Meta(gt=0)] | None = None
    """If set, full frames of a larger sensor are still simulated, but each batch and each validation image is a window
    of about this size, and 16 batches share their frames. It bounds the time and memory of a step. It has no effect on
    a degradation network."""
    batch_repeats: Annotated[int, Meta(ge=1, le=16)] = 3
    """Number of steps that use each batch of full frames (data echoing). Simulating a batch costs about as much as
    training on it. It has no effect on crops."""
    real_pair_probability: UnitFloat = 0.05
    """Probability that a batch of full frames, or a single crop, comes from `--pairs` instead of the simulation."""
    mixup_probability: UnitFloat = 0.0
    """Probability that a real pair is blended with a second one in linear light. It has no effect on crops."""
    jitter_strength: Annotated[float, Meta(ge=0, le=4)] = 0.0
    """Strength of the random shift, exposure and color gain of real pairs. At 1, a frame shifts by up to 7.5% of its
    shorter side, and varies by 30% in exposure and 6% per channel. The flat field shifts too, so use it only for a
    panel whose flare outweighs its shading. It has no effect on crops."""
    generated_tile_count: Annotated[int, Meta(ge=0, le=1024)] = 0
    """Number of tiles of random shapes (dead-leaves images) that are added to the tiles of the clean images."""
    resize_probability: UnitFloat = 0.17
    """Probability that a frame is resized to a random scale in `scale_range`. For a network that is conditioned on
    the frame's position on the sensor, two thirds of these frames are also cropped to a camera's aspect ratio."""
    crop_probability: UnitFloat = 0.08
    """Probability that a batch of full frames is replaced by unscaled crops of them. With `crop_sizes`, it is the
    probability that the crops are shortened by a few pixels, so that the network must pad them. For a face network, it
    is the probability that the first-stage output is computed from the face alone, without the rest of the frame."""
    scale_range: tuple[FrameScale, FrameScale] = (0.25, 1.125)
    """Lowest and highest scale of a resized frame, relative to the sensor. It must include 1. It applies to networks
    that are conditioned on the frame's position and scale; the others train on 0.5 to 1."""
    high_contrast_probability: UnitFloat = 0.0
    """Probability that a scene made of clean images is brightened or given high contrast."""
    graphics_probability: UnitFloat = 0.1
    """Probability that a simulated scene shows text, barcodes, stripes or solid colors."""
    reference_probability: UnitFloat = 0.35
    """Probability that a simulated scene comes from an unpaired frame in `--references`, if there are any."""
    lamp_probability: UnitFloat | None = None
    """Probability that a simulated scene has light sources far brighter than white: generated lamps, the lamps in the
    references of `--pairs`, or those of an HDR image in `--clean`. If unset, it is 0.9 for a panel that was calibrated
    on lamps or made from a PSF alone, 0.5 for another panel if there are HDR images, and otherwise 0."""
    jpeg_probability: UnitFloat = 0.0
    """Probability that the captures in a batch of full frames are JPEG-compressed, at a quality from 75 to 98."""
    zoom_range: tuple[SceneFactor, SceneFactor] = (1.3, 3.2)
    """Lowest and highest factor by which clean images are enlarged in a scene. Lower it for a sharper camera."""
    gamma_range: tuple[SceneFactor, SceneFactor] = (0.9, 1.9)
    """Lowest and highest exponent applied to the pixel values of clean images. Larger exponents darken a scene."""
    psf_jitter: Annotated[float, Meta(ge=0, le=10)] = 1.0
    """Strength of the random perturbation of the calibrated point spread function (PSF). At 1, its gain varies by
    about 1% across the frame. Up to 1, it also scales the variation in how far the lit scene extends past the frame."""
    degradation_model: Annotated[str, Meta(min_length=1)] = PHYSICS_METHOD
    """What turns clean scenes into captures: `physics` for the calibrated panel model, or the name of a degradation
    network that the panel has weights for."""
    crop_sizes: tuple[Annotated[int, Meta(ge=32, le=16384)], ...] = ()
    """Side lengths of square crops in pixels. Each step draws one, so repeat a value to make it more frequent. If
    empty, batches hold full frames."""
    batch_size: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Number of crops per step and process. If set, it replaces `batch_megapixels` for crops."""
    steps_per_frame: Annotated[int, Meta(ge=1, le=10**6)] = 32
    """When training on crops, the number of steps after which a new simulated frame joins the pool that the crops are
    drawn from."""
    augment: Literal["none", "flips", "flips_and_rotations"] = "none"
    """Random flips and 90-degree rotations of crops. The PSF is fixed to the sensor, so they simulate a panel that does
    not exist, and only the papers' recipes use them. A face network requires `none`."""

    def __post_init__(self) -> None:
        if self.resize_probability + self.crop_probability > 1:
            raise ValueError(
                f"resize_probability {self.resize_probability} and crop_probability {self.crop_probability} "
                "add up to more than 1; lower one of them"
            )
        if not self.scale_range[0] <= 1 <= self.scale_range[1]:
            raise ValueError(f"scale_range is {list(self.scale_range)}, expected a range that includes 1")


class LossConfig(ConfigSection, frozen=True):
    """The `[auxiliary_loss]` table: the terms that are added to the recipe's `loss`. A weight of 0 disables a term."""

    component_weight: LossWeight = 0.0
    """Weight of the PSNR loss within the boxes around a face's eyes, nose and mouth."""
    low_pass_weight: LossWeight = 0.0
    """Weight of the PSNR loss on 16x16 block means, which measures errors of glare and shading without the noise."""
    high_pass_weight: LossWeight = 0.0
    """Weight of the PSNR loss after subtracting the error's local mean over about 8x8 pixels. It measures errors of
    detail, which an unpredictable exposure or haze would otherwise mask."""
    lamp_weight: LossWeight = 0.0
    """Extra weight, in the main loss, of the error at pixels that are clipped in the target. With it, an output may
    also exceed white there by up to 20%, so that lamps stay white after clipping."""
    perceptual_weight: LossWeight = 0.0
    """Weight of the L1 loss between VGG features. It needs `underglass[faces]`, and downloads the VGG weights."""
    adversarial_weight: LossWeight = 0.0
    """Weight of the adversarial loss of a PatchGAN discriminator, which is trained along with the network."""
    vgg: Literal["vgg16", "vgg19"] = "vgg19"
    """The network that computes the features of the perceptual loss."""
    patch_size: Annotated[int, Meta(ge=32)] | None = None
    """Side length in pixels of the random square on which the perceptual and adversarial losses are computed. If
    unset, they use the entire image."""


class OptimizerConfig(ConfigSection, frozen=True):
    """The `[optimizer]` table: the optimizer, its learning rate schedule and the averaging of the weights."""

    name: Literal["muon", "adamw"] = "muon"
    """The optimizer. `muon` orthogonalizes the updates of convolution kernels, and uses Adam for other parameters."""
    learning_rate: PositiveFloat = 1.5e-3
    """Peak learning rate. The default suits 10,000 steps or more; about 1,000 steps from scratch do better at 0.004."""
    weight_decay: UnitFloat = 0.17
    """Decoupled weight decay of kernels larger than 1x1. With `muon`, raise it along with `learning_rate`."""
    warmup_fraction: UnitFloat = 0.02
    """Fraction of the budget over which the learning rate rises linearly to its peak."""
    ema_fraction: UnitFloat = 0.02
    """Span of the exponential moving average (EMA) of the weights, as a fraction of the steps taken so far. The
    average is what is validated and saved. 0 disables averaging."""
    schedule: Literal["linear", "cosine", "halving"] = "linear"
    """How the learning rate falls to `final_learning_rate` over the budget. `halving` halves it at equal intervals."""
    final_learning_rate: UnitFloat = 0.0
    """Learning rate at the end of the budget. The `halving` schedule needs a value above 0."""
    betas: tuple[AdamBeta, AdamBeta] = (0.9, 0.95)
    """Decay rates of the first and second moments of `adamw`. `muon` ignores them."""
    uniform_param_groups: bool = False
    """Apply one learning rate and one weight decay to all parameters, without gradient clipping, as the papers do. If
    false, biases get a quarter of the learning rate, and the gradient norm is clipped to 1."""
    batch_norm_update_fraction: UnitFloat = 1.0
    """Fraction of the budget during which batch normalization uses and accumulates the statistics of each batch. After
    it, the running statistics are frozen and used instead, as in an exported model."""

    def __post_init__(self) -> None:
        if self.schedule == "halving" and not 0 < self.final_learning_rate <= self.learning_rate:
            raise ValueError(
                f"final_learning_rate is {self.final_learning_rate}, but the halving schedule expects a value "
                f"above 0 and at most learning_rate, {self.learning_rate}"
            )


class QuantizationConfig(ConfigSection, frozen=True):
    """The `[quantize]` table: what `underglass quantize` does differently from training."""

    budget: Budget = field(default_factory=lambda: Budget(steps=1000, minutes=15))
    """Length of quantization-aware training, as `steps`, `minutes` or both. It ends when either is reached."""
    calibration_batch_count: Annotated[int, Meta(ge=1, le=10**4)] = 24
    """Number of training batches on which the activation ranges are calibrated and the kernels are rounded."""
    clipping_error_weight: PositiveFloat = 1.0
    """Weight of the clipping error relative to the rounding error when activation ranges are calibrated. Larger values
    widen the ranges."""
    learning_rate: PositiveFloat = 3e-4
    """Peak learning rate of quantization-aware training. It replaces `optimizer.learning_rate`."""
    high_contrast_probability: UnitFloat = 0.1
    """Probability of a bright or high-contrast scene during quantization. It replaces the key in `[data]`, because a
    float network generalizes to brighter scenes than it was trained on, whereas an activation range clips them."""
    graphics_probability: UnitFloat = 0.1
    """Probability of a scene with text, barcodes, stripes or solid colors during quantization. It replaces the key in
    `[data]`. The ranges are calibrated on a fixed set of such scenes at any value."""


class Recipe(ConfigSection, frozen=True):
    """The top level of a recipe."""

    network: str
    """Name of the network to train, which is also the name of its weights file in the panel directory."""
    budget: Budget
    """Length of training, as `steps`, `minutes` or both. It ends when either is reached. `--steps` and `--minutes`
    replace the entire budget."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides of the network's architecture, such as `widths`. The keys are the fields of its configuration class in
    `model/networks/`."""
    loss: Literal["psnr", "l1"] = "psnr"
    """The main loss: `psnr` is the logarithm of each image's mean squared error, and `l1` the mean absolute error."""
    auxiliary_loss: LossConfig = field(default_factory=LossConfig)
    """Weighted terms that are added to `loss`."""
    distillation_weight: UnitFloat = 0.0
    """Fraction of each target that is replaced by the output of the `--init` weights. That output is free of what no
    network can predict, so a pruned network recovers in far fewer steps. It has no effect on quantization."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Floating-point precision of the forward pass. `auto` selects `fp16` on a GPU, `bf16` on a CPU that supports it
    natively, and `fp32` otherwise."""
    compile: bool = False
    """On a GPU, run the most frequent shape of batch through `torch.compile`, which takes about a minute."""
    cuda_graphs: bool = False
    """On one GPU, replay each recurring shape of batch as a CUDA graph, which spares launching its kernels one by one.
    It has no effect with `adamw`, or with a perceptual or adversarial loss."""
    seed: Annotated[int, Meta(ge=0)] = 0
    """Random seed of the initial weights and of the batches."""
    checkpoint_seconds: Annotated[float, Meta(ge=0)] = 60
    """Interval in seconds between the checkpoints from which an interrupted run resumes."""
    data: DataConfig = field(default_factory=DataConfig)
    """How batches are mixed from real pairs and simulated captures."""
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    """The optimizer and its learning rate schedule."""
    quantize: QuantizationConfig = field(default_factory=QuantizationConfig)
    """The settings of `underglass quantize`."""


def load_recipe(recipe: Recipe | StrPath) -> Recipe:
    """Load a recipe. The keys of earlier releases are migrated.

    Args:
        recipe: The name of a shipped recipe, the path of a TOML file, or a `Recipe`, which is returned as it is.

    Returns:
        The validated recipe.

    Raises:
        RecipeError: The file is missing, is not UTF-8 TOML, or has an unknown key or an invalid value.
    """
    if isinstance(recipe, Recipe):
        return recipe
    shipped_paths = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}
    path = shipped_paths.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise RecipeError(f"{recipe}: no such recipe; expected a TOML file or one of {', '.join(shipped_paths)}")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return msgspec.convert(migrate_recipe(values), Recipe)
    except UnicodeDecodeError as error:
        raise RecipeError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecipeError) as error:
        raise RecipeError(f"{path}: {error}") from error


def apply_settings(recipe: Recipe, settings: Iterable[str]) -> Recipe:
    """Override keys of a recipe.

    Args:
        recipe: The recipe to start from.
        settings: `KEY=VALUE` strings such as `config.fusion=false`, applied in order. The key is dotted, and the value
            is TOML, except that a string needs no quotes.

    Returns:
        A new recipe.

    Raises:
        RecipeError: A setting is malformed, has an unknown or renamed key, or has an invalid value.
    """
    for setting in settings:
        recipe = _apply_setting(recipe, setting)
    return recipe


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` with all its keys as JSON values, which compare equal to those read from a stored header."""
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(recipe))
    return values


def _apply_setting(recipe: Recipe, setting: str) -> Recipe:
    if "=" not in setting:
        raise RecipeError(f"setting {setting!r} has no value; expected KEY=VALUE, such as config.fusion=false")
    current_setting = migrate_setting(setting)
    if current_setting != setting:
        raise RecipeError(f"setting {setting!r} uses a name of an earlier release; write {current_setting!r}")

    key, value = parse_setting(setting)
    *table_names, name = key.split(".")
    values = msgspec.to_builtins(recipe)
    try:
        table = values
        for table_name in table_names:
            table = table[table_name]
        table[name] = value
        return msgspec.convert(values, Recipe)
    except (KeyError, TypeError) as error:
        known_tables = ", ".join(name for name, value in values.items() if isinstance(value, dict))
        raise RecipeError(
            f"setting {setting!r}: a recipe has no table {'.'.join(table_names)}; expected one of {known_tables}"
        ) from error
    except msgspec.ValidationError as error:
        raise RecipeError(f"setting {setting!r}: {error}") from error
