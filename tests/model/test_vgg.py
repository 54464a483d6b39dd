"""Loading VGG weights from a local file, and the errors of a bad file and of a failed download."""

import pytest
import torch
from safetensors.torch import save_file

from underglass.core.errors import DownloadError, ModelError
from underglass.model.vgg import load_pretrained_features

pytestmark = pytest.mark.slow


def test_local_file_is_loaded_only_as_its_own_model(tmp_path, monkeypatch):
    from torchvision.models import vgg

    expected = vgg.make_layers(vgg.cfgs["D"])
    path = tmp_path / "vgg16.safetensors"
    save_file(expected.state_dict(prefix="features."), path)
    monkeypatch.setenv("UNDERGLASS_VGG16_WEIGHTS", str(path))
    monkeypatch.setenv("UNDERGLASS_VGG19_WEIGHTS", str(path))

    x = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(load_pretrained_features("vgg16")(x), expected(x))
    with pytest.raises(ModelError, match=r"vgg16\.safetensors is not a safetensors file of vgg19"):
        load_pretrained_features("vgg19")
    path.unlink()
    with pytest.raises(ModelError, match="UNDERGLASS_VGG16_WEIGHTS"):
        load_pretrained_features("vgg16")


def test_failed_download_names_the_remedy(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route to host")

    monkeypatch.delenv("UNDERGLASS_VGG19_WEIGHTS", raising=False)
    monkeypatch.setattr("timm.create_model", fail_download)
    with pytest.raises(DownloadError, match=r"could not be downloaded.*UNDERGLASS_VGG19_WEIGHTS"):
        load_pretrained_features("vgg19")
