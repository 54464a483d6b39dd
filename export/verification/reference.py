"""The expected values of a verification: test inputs, and the float network's outputs for them in PyTorch."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

from torch import Tensor

from ...artifacts.model_metadata import INTEGER_PRECISIONS, Precision
from ...core.geometry import SensorRoi, resolve_sensor_roi
from ...data.pairs import Pair
from ...model.layers.traversal import hook_activations
from ...synthesis.sample_images import simulate_portrait_pair, simulate_sample_pairs, simulate_stress_pairs
from ...synthesis.samples import Sample
from ..conversion.source import ExportSource
from .cases import VerificationCase
from .inputs import SIMULATED_PAIR_SETS, PairSets, iter_samples, iter_stress_patterns

CaseSets = dict[str, list[VerificationCase]]
"""Lists of cases by the name that they have in a report."""


class FloatReference:
    """The test cases of one `ExportSource`. They are computed on first use, and shared by all of its files.

    Attributes:
        source: The network and frame that the files are exported from.
        activation_sizes: The element count of each activation, in execution order. Filled when a case is computed.
    """

    def __init__(self, source: ExportSource, pair_sets: PairSets = SIMULATED_PAIR_SETS) -> None:
        """Test `source` on the named `pair_sets`. A set that is None consists of simulated sample photos."""
        self.source = source
        self.activation_sizes: dict[str, int] = {}
        self._pair_sets = pair_sets

    @cached_property
    def image_sets(self) -> CaseSets:
        """The cases of each pair set."""
        case_sets = {}
        for name, pairs in self._pair_sets.items():
            if not pairs and self.source.signature.purpose == "face_refinement":
                cases = self._iter_cases([simulate_portrait_pair(self.source.panel)], shows_face=True)
            else:
                cases = self._iter_cases(pairs or simulate_sample_pairs(self.source.panel, self._scene_roi))
            case_sets[name] = list(cases)
        return case_sets

    def get_stress_cases(self, precision: Precision) -> CaseSets:
        """Return the stress set for a file of `precision`, with one case per name.

        An integer file has ranges only for what can pass the panel, and gets simulated captures. A float file has no
        such limit, and gets the harsher patterns that bypass the panel model.
        """
        return self._stress_captures if precision in INTEGER_PRECISIONS else self._stress_patterns

    def get_cases(self, precision: Precision) -> list[VerificationCase]:
        """Return the cases of `image_sets`, followed by those of the stress set for `precision`."""
        return list(chain(*self.image_sets.values(), *self.get_stress_cases(precision).values()))

    @property
    def _scene_roi(self) -> SensorRoi:
        """The region that simulated scenes must cover. Face crops are taken from the full sensor."""
        if self.source.signature.size:
            return resolve_sensor_roi(self.source.panel.sensor, self.source.panel.sensor)
        return self.source.sensor_roi

    @cached_property
    def _stress_captures(self) -> CaseSets:
        pairs = simulate_stress_pairs(self.source.panel, self._scene_roi)
        return {pair.name: [next(self._iter_cases([pair]))] for pair in pairs}

    @cached_property
    def _stress_patterns(self) -> CaseSets:
        patterns = iter_stress_patterns(self.source.signature, self.source.size)
        return {name: [self._compute_case(sample, has_ground_truth=False)] for name, sample in patterns}

    def _iter_cases(self, pairs: Sequence[Pair], shows_face: bool = False) -> Iterator[VerificationCase]:
        source = self.source
        for sample in iter_samples(pairs, source.signature, source.panel, source.sensor_roi):
            yield self._compute_case(sample, has_ground_truth=True, shows_face=shows_face)

    def _compute_case(self, sample: Sample, has_ground_truth: bool, shows_face: bool = False) -> VerificationCase:
        def record_size(name: str, activation: Tensor) -> Tensor:
            self.activation_sizes[name] = activation.numel()
            return activation

        network = self.source.network
        batch = sample.to_batch(self.source.signature, self.source.conditioning_maps)
        with hook_activations(network, record_size):
            output = network(*batch.inputs).clamp(0, 1)
        return VerificationCase(self.source, batch, output, has_ground_truth, shows_face)
