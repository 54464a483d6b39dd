"""A fixture that makes verification cheaper in the export tests."""

import pytest

from underglass.export.verification import reference

_face_samples = {}


@pytest.fixture(scope="module", autouse=True)
def cached_face_samples():
    """Compute the face crops of each pair once per process. Each needs a pass of `photo` over the full sensor."""
    iter_samples = reference.iter_samples

    def iter_cached_samples(pairs, signature, panel, sensor_roi):
        if not signature.refines:
            yield from iter_samples(pairs, signature, panel, sensor_roi)
            return
        weights_sha256 = panel.read_weights_header(signature.refines).sha256
        for pair in pairs:
            key = (panel.sha256, weights_sha256, hash(pair.capture.tobytes()))
            if key not in _face_samples:
                _face_samples[key] = list(iter_samples([pair], signature, panel, sensor_roi))
            yield from _face_samples[key]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(reference, "iter_samples", iter_cached_samples)
        yield
