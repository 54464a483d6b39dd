"""Write the test vectors of the Android app: seeded inputs, with the outputs of the Python code and Pillow.

The Kotlin tests compare the app's implementations with these outputs. `make android-test` runs this script after it
has bundled the models. The index is `android_demo/build/vectors/vectors.json`. Each image is a raw uint8 file in the
same directory, which the index describes with an image entry: `{"file": name, "size": [width, height]}`.
"""

import json
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from skimage import data

from underglass import Restorer
from underglass.artifacts.signature import Signature
from underglass.bench.android.golden_data import write_golden_data
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.imaging.color.transfer import convert_transfer
from underglass.imaging.face_alignment import FACE_CROP_SIZE, FFHQ_TEMPLATE, Face, FaceCrop
from underglass.imaging.metrics import compute_psnr
from underglass.runtime.faces.download import MESH_MODEL, load_face_model
from underglass.runtime.faces.refiner import refine_faces
from underglass.runtime.tflite.graph import Graph
from underglass.runtime.tflite.interpreter import ImageModel

BUILD_DIRECTORY = Path(__file__).parent.parent / "build"
ASSETS_DIRECTORY = BUILD_DIRECTORY / "assets"
OUTPUT_DIRECTORY = BUILD_DIRECTORY / "vectors"
PANEL_NAME = "toled"
FACE_CASE_COUNT = 12
FACES_PER_CASE = 2

JsonObject = dict[str, Any]


class FakeFaceNetwork:
    """A substitute for the face network, which `FakeFaceNetwork` in FacesTest.kt also implements.

    Its output depends on every input and on the orientation of the crop. It differs strongly from the coarse output,
    so that an error in the blend weights is visible.
    """

    def __init__(self, signature: Signature) -> None:
        self.metadata = SimpleNamespace(signature=signature)

    def __call__(self, _roi: None, capture: np.ndarray, coarse_output: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        return capture[::-1] ^ coarse_output ^ np.uint8(int(boxes[0, 0]) & 255)


def write_raw_image(file_name: str, image: Image.Image | np.ndarray) -> JsonObject:
    """Write the pixels of `image` to `file_name` in the output directory, and return its image entry."""
    pixels = np.asarray(image)
    (OUTPUT_DIRECTORY / file_name).write_bytes(pixels.tobytes())
    return {"file": file_name, "size": Size.from_shape(pixels.shape)}


def write_yuv420(file_stem: str, image: Image.Image) -> tuple[JsonObject, Image.Image]:
    """Write `image` as three YUV 4:2:0 plane files named `file_stem`.

    Returns:
        The image entries of the planes under the keys `y`, `u` and `v`, and the planes decoded to a YCbCr image with
        nearest-neighbor chroma.
    """
    y, u, v = image.convert("YCbCr").split()
    planes = {"y": y, "u": u.reduce(2), "v": v.reduce(2)}
    entries = {name: write_raw_image(f"{file_stem}.{name}", plane) for name, plane in planes.items()}
    upsampled_planes = [plane.resize(y.size, Image.Resampling.NEAREST) for plane in planes.values()]
    return entries, Image.merge("YCbCr", upsampled_planes)


def serialize_landmarks(face: Face) -> list[list[float]]:
    """Return the landmarks of `face` as [x, y] pairs."""
    return [[point.real, point.imag] for point in face.points]


def build_percentile_cases(rng: np.random.Generator) -> list[JsonObject]:
    """Return samples of several lengths from `rng`, each with its 50th and 95th percentiles."""
    samples = [rng.exponential(20, count) for count in (1, 2, 7, 20, 101)]
    return [{"values": list(values), "expected": list(np.percentile(values, (50, 95)))} for values in samples]


def build_aspect_ratio_cases() -> list[JsonObject]:
    """Return image sizes near a sensor's aspect ratio, each with the kind of sensor region that `restore` infers."""
    sensor_size = Size(2047, 1025)
    sizes = [Size(width, width // 2 + offset) for width in (600, 1023, 2047, 4000) for offset in range(-2, 5)]
    return [{"size": size, "sensor": sensor_size, "kind": resolve_sensor_roi(size, sensor_size).kind} for size in sizes]


def write_yuv_conversion_case(rng: np.random.Generator) -> JsonObject:
    """Write a 96x72 YUV frame and Pillow's conversions of it to RGB at several sizes, and return their entries."""
    image = Image.fromarray(data.coffee()).resize((96, 72))
    # Saturated colors exercise the clamping.
    saturated_patch = Image.fromarray(rng.integers(0, 2, (4, 4, 3), np.uint8) * 255)
    image.paste(saturated_patch.resize((16, 16), Image.Resampling.NEAREST), (40, 28))
    plane_entries, decoded = write_yuv420("coffee", image)

    wide_box = (0, 12, 96, 60)
    square_box = (12, 0, 84, 72)
    scaled_size = (80, 40)
    y, u, v = decoded.split()
    scaled_planes = [
        y.transform(scaled_size, Image.Transform.EXTENT, wide_box, Image.Resampling.BILINEAR),
        u.transform(scaled_size, Image.Transform.EXTENT, wide_box, Image.Resampling.NEAREST),
        v.transform(scaled_size, Image.Transform.EXTENT, wide_box, Image.Resampling.NEAREST),
    ]
    expected_images = [
        decoded,
        decoded.reduce(2),
        decoded.crop(wide_box),
        decoded.crop(square_box),
        Image.merge("YCbCr", scaled_planes),
    ]
    expected_entries = [
        write_raw_image(f"coffee{index}.rgb", expected.convert("RGB")) for index, expected in enumerate(expected_images)
    ]
    return {**plane_entries, "expected": expected_entries}


def write_orientation_cases(rng: np.random.Generator) -> list[JsonObject]:
    """Write a 3x2 image and its upright version for each EXIF orientation, and return their entries."""
    image = Image.fromarray(rng.integers(0, 256, (2, 3, 3), np.uint8))
    stored_entry = write_raw_image("exif.rgb", image)
    cases = []
    for tag_value in range(1, 9):
        image.getexif()[ExifTags.Base.Orientation] = tag_value
        upright_entry = write_raw_image(f"exif{tag_value}.rgb", ImageOps.exif_transpose(image))
        cases.append({"tag": tag_value, "stored": stored_entry, "upright": upright_entry})
    return cases


def sample_face(rng: np.random.Generator, frame_size: Size) -> Face:
    """Return a face with a random scale, roll and shape, centered anywhere in a frame of `frame_size`."""
    pose = rng.uniform(0.3, 1.5) * np.exp(2j * np.pi * rng.random())
    center = complex(*(rng.random(2) * frame_size))
    centered_template = FFHQ_TEMPLATE - FACE_CROP_SIZE / 2 * (1 + 1j)
    return Face((centered_template + rng.normal(0, 6, 5)) * pose + center)


def describe_face_crop(face: Face, capture: np.ndarray) -> JsonObject:
    """Return the geometry of the crop around `face`, and the CRC-32 of its pixels in the (H, W, 3) `capture`."""
    crop = FaceCrop.from_face(face, Size.from_shape(capture.shape))
    return {
        "landmarks": serialize_landmarks(face),
        "side_length": face.side_length,
        "left": crop.left,
        "top": crop.top,
        "rot90_count": crop.rot90_count,
        "boxes": crop.transform_face(face).get_component_boxes().ravel().tolist(),
        "crop_crc": zlib.crc32(crop.extract_pixels(capture)),
    }


def write_face_crop_cases(rng: np.random.Generator) -> list[JsonObject]:
    """Write noise frames before and after face refinement, and return their entries with the faces' geometry.

    Some faces extend past the frame's edge, and some frames are smaller than the crop.
    """
    network = FakeFaceNetwork(Restorer(PANEL_NAME, network="dgformer").metadata.signature)
    cases = []
    for index in range(FACE_CASE_COUNT):
        width, height = rng.integers(150, 900, 2).tolist()
        capture, coarse_output = rng.integers(0, 256, (2, height, width, 3), np.uint8)
        faces = [sample_face(rng, Size(width, height)) for _ in range(FACES_PER_CASE)]
        refined = refine_faces(network, capture, coarse_output, faces)
        cases.append(
            {
                "faces": [describe_face_crop(face, capture) for face in faces],
                "capture": write_raw_image(f"capture{index}.rgb", capture),
                "coarse_output": write_raw_image(f"coarse_output{index}.rgb", coarse_output),
                "refined": write_raw_image(f"refined{index}.rgb", refined),
            }
        )
    return cases


def load_bundled_model(role: str) -> ImageModel:
    """Return the test panel's bundled model for `role`, which is a key of `models` in catalog.json."""
    catalog = json.loads((ASSETS_DIRECTORY / "catalog.json").read_text())
    panels_by_name = {panel["name"]: panel for panel in catalog["panels"]}
    model_directory = ASSETS_DIRECTORY / panels_by_name[PANEL_NAME]["models"][role]["folder"]
    return ImageModel((model_directory / "model.tflite").read_bytes())


def simulate_capture(role: str, clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (H, W, 3) uint8 image `clean` degraded by the bundled simulator `role`, with noise from `rng`."""
    return load_bundled_model(role)(clean, rng.standard_normal(clean.shape, np.float32))


def write_capture_files(capture: np.ndarray) -> None:
    """Write the linear `capture` as an untagged PNG, and converted to sRGB as a PNG with an ICC profile."""
    Image.fromarray(capture).save(OUTPUT_DIRECTORY / "capture.png", compress_level=1)
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    srgb_capture = Image.fromarray(convert_transfer(capture, "linear", "srgb"))
    srgb_capture.save(OUTPUT_DIRECTORY / "capture-srgb.png", compress_level=1, icc_profile=srgb_profile)


def write_selfie_case(rng: np.random.Generator) -> JsonObject:
    """Write a portrait as a front camera's frame, its simulated capture and its restoration, and return the entries."""
    upright = ImageOps.fit(Image.fromarray(data.astronaut()), (1536, 2048), centering=(0.25, 0))
    upright.save(OUTPUT_DIRECTORY / "upright.jpg")
    plane_entries, decoded = write_yuv420("selfie", upright.transpose(Image.Transpose.ROTATE_270))
    # The panel's 2048x1024 sensor corresponds to the central rows of the 2048x1536 frame.
    clean = convert_transfer(np.asarray(decoded.convert("RGB"))[256:1280], "srgb", "linear")
    capture = simulate_capture("still_simulator", clean, rng)
    write_capture_files(capture)

    preview_clean = np.asarray(Image.fromarray(clean).reduce(2))
    preview_capture = simulate_capture("viewfinder_simulator", preview_clean, rng)
    preview_restored = load_bundled_model("viewfinder")(preview_capture)

    restorer = Restorer(PANEL_NAME)
    restored = restorer(capture)
    coarse_output = Restorer(PANEL_NAME, faces=False)(capture)
    return {
        **plane_entries,
        "clean": write_raw_image("selfie-clean.rgb", clean),
        "capture": write_raw_image("selfie-capture.rgb", capture),
        "coarse_output": write_raw_image("selfie-coarse_output.rgb", coarse_output),
        "restored": write_raw_image("selfie-restored.rgb", restored),
        "faces": [serialize_landmarks(face) for face in restorer.faces],
        "capture_psnr_db": compute_psnr(capture, clean),
        "preview_capture_psnr_db": compute_psnr(preview_capture, preview_clean),
        "preview_restored_psnr_db": compute_psnr(preview_restored, preview_clean),
    }


def write_unsupported_model() -> None:
    """Copy a bundled model with its golden data, and set its operator versions to one that no runtime supports."""
    directory = shutil.copytree(ASSETS_DIRECTORY / "panel0/viewfinder", OUTPUT_DIRECTORY / "unsupported_model")
    model_path = directory / "model.tflite"
    graph = Graph(model_path.read_bytes())
    for operator_code in graph.model.operatorCodes:
        operator_code.version = 99
    model_path.write_bytes(graph.to_bytes())


def main() -> None:
    """Replace the output directory with newly generated vectors."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    OUTPUT_DIRECTORY.mkdir(parents=True)
    write_unsupported_model()
    # A float model with two outputs that Underglass did not export, as `bench --android` would push it.
    write_golden_data(OUTPUT_DIRECTORY / "third_party_model", load_face_model(MESH_MODEL))
    rng = np.random.default_rng(0)
    code_values = np.arange(256, dtype=np.uint8)
    vectors = {
        "srgb_to_linear": convert_transfer(code_values, "srgb", "linear").tolist(),
        "linear_to_srgb": convert_transfer(code_values, "linear", "srgb").tolist(),
        "percentiles": build_percentile_cases(rng),
        "aspect_ratios": build_aspect_ratio_cases(),
        "yuv_conversion": write_yuv_conversion_case(rng),
        "orientations": write_orientation_cases(rng),
        "face_crops": write_face_crop_cases(rng),
        "selfie": write_selfie_case(rng),
    }
    (OUTPUT_DIRECTORY / "vectors.json").write_text(json.dumps(vectors, default=float))


if __name__ == "__main__":
    main()
