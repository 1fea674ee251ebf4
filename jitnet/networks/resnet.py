"""ResNet-18 (He et al., 2016), with the keys that timm and torchvision give its weights."""

from collections.abc import Sequence
from typing import Any

from jitnet.core.errors import FileAccessError, MissingFileError
from jitnet.core.extras import require
from jitnet.ir.nodes import Input, Node
from jitnet.layers.activations import ReLU
from jitnet.layers.convolution import Conv2D
from jitnet.layers.linear import Dense
from jitnet.layers.norms import BatchNorm
from jitnet.layers.pooling import GlobalAvgPool, MaxPool2D
from jitnet.layers.shapes import Add
from jitnet.networks.graph import Graph
from jitnet.storage.archive import read_tensors
from jitnet.storage.files import PathLike

PUBLISHED = "timm/resnet18.a1_in1k"
# Of ImageNet's red, green and blue, from 0 to 1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _normed_conv(x: Node, filters: int, size: int, stride: int, conv: str, norm: str) -> Node:
    return BatchNorm(name=norm)(Conv2D(filters, size, stride=stride, padding=size // 2, bias=False, name=conv)(x))


def _block(x: Node, filters: int, stride: int, name: str) -> Node:
    y = ReLU(name=f"{name}.act1")(_normed_conv(x, filters, 3, stride, f"{name}.conv1", f"{name}.bn1"))
    y = _normed_conv(y, filters, 3, 1, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = _normed_conv(x, filters, 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return ReLU(name=f"{name}.act2")(Add(name=f"{name}.add")([y, x]))


def resnet18(
    weights: PathLike | None = None, *, classes: int = 1000, input_shape: Sequence[int] = (224, 224, 3), **options: Any
) -> Graph:
    """The network for images that are standardised as ImageNet's. `options` are those of `Graph`.

    Args:
        weights: A safetensors file; "timm/resnet18.a1_in1k", to download those (extra `hub`); or None for random ones.
        classes: With another number than the file has, the last layer, "fc", starts at random.
    """
    image = Input(input_shape)
    x = MaxPool2D(3, stride=2, padding=1, name="maxpool")(
        ReLU(name="act1")(_normed_conv(image, 64, 7, 2, "conv1", "bn1"))
    )
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        x = _block(_block(x, filters, 1 if stage == 1 else 2, f"layer{stage}.0"), filters, 1, f"layer{stage}.1")
    net = Graph(image, Dense(classes, name="fc")(GlobalAvgPool(name="global_pool")(x)), **options)
    if weights == PUBLISHED:
        hub = require("huggingface_hub", "hub", "Downloading weights")
        try:
            weights = hub.hf_hub_download(PUBLISHED, "model.safetensors")
        except Exception as error:  # its HTTP and Xet clients have errors of their own, which are not OSError
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
            raise kind(f"Cannot download {PUBLISHED}: {str(error).rstrip('.')}. Try again.") from error
    if weights is not None:
        tensors = read_tensors(weights)[0]
        if len(tensors.get("fc.bias", ())) != classes:
            tensors |= {key: value for key, value in net.state_dict().items() if key.startswith("fc.")}
        net.load_state_dict(tensors)
    return net
