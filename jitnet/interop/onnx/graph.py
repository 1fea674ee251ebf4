"""Writing an ONNX graph one operation at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.extras import require
from jitnet.core.version import VERSION

_OPSET, _IR_VERSION = 18, 8


class OnnxGraph:
    """Values are known by their names. In place of a name, an operation takes a constant: floats become float32."""

    def __init__(self, prefix: str = "v") -> None:
        self.onnx = require("onnx", "onnx", "Exporting to ONNX")
        self._prefix = prefix
        self._count = 0
        self._integers: dict[str, str] = {}  # the inputs that floats were made of
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def constant(self, value: Any, real: Any = np.float32) -> str:
        """A name stays as it is."""
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), self.new_name()
        self._constants.append(
            self.onnx.numpy_helper.from_array(array.astype(real if array.dtype.kind == "f" else np.int64), name)
        )
        return name

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """An operation with `count` outputs."""
        outputs = [self.new_name() for _ in range(count)]
        self._nodes.append(self.onnx.helper.make_node(kind, list(map(self.constant, inputs)), outputs, **attributes))
        return outputs

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, kind, *inputs, **attributes)[0]

    def as_floats(self, value: str) -> str:
        return self("Cast", value, to=self.onnx.TensorProto.FLOAT)

    def as_integers(self, value: str) -> str:
        return self._integers.get(value) or self("Cast", value, to=self.onnx.TensorProto.INT64)

    def zeros(self, shape: str) -> str:
        return self("ConstantOfShape", shape)

    def last_axis(self, value: str, start: int, stop: int) -> str:
        return self("Slice", value, [start], [stop], [-1])

    def _described(self, name: str, shape: Sequence[int | None], steps: str, type_name: str = "FLOAT") -> Any:
        kind = getattr(self.onnx.TensorProto, type_name)
        return self.onnx.helper.make_tensor_value_info(name, kind, ["batch", *(size or steps for size in shape)])

    def input(self, name: str, shape: Sequence[int | None], is_integer: bool = False, is_double: bool = False) -> str:
        type_name = "INT64" if is_integer else "DOUBLE" if is_double else "FLOAT"
        self._inputs.append(self._described(name, shape, f"{name}_steps", type_name))
        if not is_integer:
            return name
        self._integers[floats := self.as_floats(name)] = name
        return floats

    def output(self, name: str, value: str, shape: Sequence[int | None]) -> None:
        self._nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(self._described(name, shape, f"{name}_steps"))

    def graph(self) -> Any:
        return self.onnx.helper.make_graph(self._nodes, "jitnet", self._inputs, self._outputs, self._constants)

    def file_contents(self, metadata: dict[str, str]) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            self.graph(),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jitnet",
            producer_version=VERSION,
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()
