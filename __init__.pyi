# The public API. `lazy_loader` reads this list at run time, and type checkers read it statically.
from .artifacts.panel import Panel as Panel
from .bench.android.benchmark import benchmark_android as benchmark_android
from .bench.latency.host import benchmark as benchmark
from .bench.quality.degradation import evaluate_degradation as evaluate_degradation
from .bench.quality.restoration import evaluate as evaluate
from .bench.suite.measure import measure as measure
from .bench.suite.report.markdown import render_results as render_results
from .calibration.aperture import Aperture as Aperture
from .calibration.calibrate import calibrate as calibrate
from .calibration.camera_spec import CameraSpec as CameraSpec
from .calibration.charts import write_charts as write_charts
from .core.errors import UnderglassError as UnderglassError
from .export.exporter import export_coreml as export_coreml
from .export.exporter import export_onnx as export_onnx
from .export.exporter import export_tflite as export_tflite
from .export.pack import pack_panel as pack_panel
from .export.verification.verify import verify as verify
from .imaging.raw import Raw as Raw
from .imaging.raw import RawFormat as RawFormat
from .quantize.qat import quantize_weights as quantize_weights
from .runtime.faces.download import download_face_models as download_face_models
from .runtime.restore_files import restore_files as restore_files
from .runtime.restorer import Restorer as Restorer
from .runtime.restorer import restore as restore
from .synthesis.dataset_writer import synthesize as synthesize
from .synthesis.simulator import Simulator as Simulator
from .training.dataset import Data as Data
from .training.pretrain import pretrain as pretrain
from .training.train import train as train
from .workflows.adaptation.pipeline import adapt as adapt
from .workflows.android_bundle import bundle_panels as bundle_panels
from .workflows.find_landmarks import find_landmarks as find_landmarks
from .workflows.retrain import retrain as retrain

__all__: list[str]
