"""ResNet-18, 34 and 50 (He et al., 2016), with the keys that timm and torchvision give their weights."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jitnet.ir.nodes import Input, Node
from jitnet.layers.activations import ReLU
from jitnet.layers.convolution import Conv2D
from jitnet.layers.linear import Dense
from jitnet.layers.norms import BatchNorm
from jitnet.layers.pooling import GlobalAvgPool, MaxPool2D
from jitnet.layers.shapes import Add
from jitnet.networks.graph import Graph
from jitnet.pretrained.hub import ModelFiles
from jitnet.storage.archive import read_tensors
from jitnet.storage.files import PathLike

# Of ImageNet's red, green and blue, from 0 to 1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}  # in each stage


def _normed_conv(x: Node, filters: int, size: int, stride: int, conv: str, norm: str) -> Node:
    return BatchNorm(name=norm)(Conv2D(filters, size, stride=stride, padding=size // 2, bias=False, name=conv)(x))


def _block(x: Node, convolutions: Sequence[tuple[int, int, int]], name: str) -> Node:
    """Each convolution is given as its filters, its size and its stride."""
    y = x
    for number, given in enumerate(convolutions, 1):
        y = _normed_conv(y, *given, f"{name}.conv{number}", f"{name}.bn{number}")
        y = ReLU(name=f"{name}.act{number}")(y) if number < len(convolutions) else y
    stride = max(each for _, _, each in convolutions)
    if stride > 1 or x.shape != y.shape:
        x = _normed_conv(x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return ReLU(name=f"{name}.act{len(convolutions)}")(Add(name=f"{name}.add")([y, x]))


def _resnet(depth: int, weights: PathLike | None, classes: int, input_shape: Sequence[int], options: Any) -> Graph:
    image = Input(input_shape)
    x = ReLU(name="act1")(_normed_conv(image, 64, 7, 2, "conv1", "bn1"))
    x = MaxPool2D(3, stride=2, padding=1, name="maxpool")(x)
    for stage, (filters, blocks) in enumerate(zip((64, 128, 256, 512), _BLOCKS[depth], strict=True), 1):
        for index in range(blocks):
            stride = 2 if stage > 1 and index == 0 else 1
            basic = [(filters, 3, stride), (filters, 3, 1)]
            bottleneck = [(filters, 1, 1), (filters, 3, stride), (4 * filters, 1, 1)]
            x = _block(x, bottleneck if depth >= 50 else basic, f"layer{stage}.{index}")
    net = Graph(image, Dense(classes, name="fc")(GlobalAvgPool(name="global_pool")(x)), **options)
    if weights is not None:
        is_published = isinstance(weights, str) and weights.startswith("timm/") and not Path(weights).is_file()
        tensors = read_tensors(ModelFiles(weights).weights() if is_published else weights)[0]
        if len(tensors.get("fc.bias", ())) != classes:
            tensors |= {key: value for key, value in net.state_dict().items() if key.startswith("fc.")}
        net.load_state_dict(tensors)
    return net


def resnet18(
    weights: PathLike | None = None, *, classes: int = 1000, input_shape: Sequence[int] = (224, 224, 3), **options: Any
) -> Graph:
    """The network for images that are standardised as ImageNet's. `options` are those of `Graph`.

    Args:
        weights: A safetensors file; a name such as "timm/resnet18.a1_in1k", to download those (extra `hub`); or None
            for random ones.
        classes: With another number than the file has, the last layer, "fc", starts at random.
    """
    return _resnet(18, weights, classes, input_shape, options)


def resnet34(
    weights: PathLike | None = None, *, classes: int = 1000, input_shape: Sequence[int] = (224, 224, 3), **options: Any
) -> Graph:
    """Like `resnet18`, with weights such as "timm/resnet34.a1_in1k"."""
    return _resnet(34, weights, classes, input_shape, options)


def resnet50(
    weights: PathLike | None = None, *, classes: int = 1000, input_shape: Sequence[int] = (224, 224, 3), **options: Any
) -> Graph:
    """Like `resnet18`, with weights such as "timm/resnet50.a1_in1k"."""
    return _resnet(50, weights, classes, input_shape, options)


RESNETS: dict[str, Callable[..., Graph]] = {each.__name__: each for each in (resnet18, resnet34, resnet50)}
