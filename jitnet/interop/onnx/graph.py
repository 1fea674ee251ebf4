"""Writing an ONNX graph one operation at a time."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.core.extras import require
from jitnet.core.version import VERSION

_OPSET, _IR_VERSION = 18, 8
# Larger constants lie in the main graph, where subgraphs share them. Shape inference sees only a graph's own.
_LARGEST_LOCAL_CONSTANT = 64

Branch = Callable[["OnnxGraph"], Sequence[str]]


class OnnxGraph:
    """Values are known by their names. In place of a name, an operation takes a constant: floats become float32.

    A subgraph is given its `parent`, and may use that one's values.
    """

    def __init__(self, parent: "OnnxGraph | None" = None) -> None:
        self.onnx = require("onnx", "onnx", "Exporting to ONNX")
        self._main: OnnxGraph = parent._main if parent else self
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count(1)
        # The integers and the booleans that floats were cast from
        self._integers: dict[str, str] = {}
        self._booleans: dict[str, str] = {}
        self._integer_inputs: set[str] = parent._integer_inputs if parent else set()
        self._nodes: list[Any] = []
        self._constants: dict[Any, Any] = {}
        self._used: set[str] = parent._used if parent else set()  # onnxruntime warns of a constant that is not
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: Any, real: Any = np.float32) -> str:
        """A name stays as it is."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        with np.errstate(over="ignore"):  # -1e100 in a mask is as good as infinity
            array = array.astype(real if array.dtype.kind == "f" else np.int64)
        known = (self._main if array.size > _LARGEST_LOCAL_CONSTANT else self)._constants
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in known:
            known[key] = self.onnx.numpy_helper.from_array(array, self.new_name())
        return known[key].name

    def double(self, value: Any) -> str:
        return self.constant(np.asarray(value, float), np.float64)

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """An operation with `count` outputs."""
        outputs = [self.new_name() for _ in range(count)]
        self._used.update(names := list(map(self.constant, inputs)))
        self._nodes.append(self.onnx.helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, kind, *inputs, **attributes)[0]

    def cast(self, value: str, type_name: str) -> str:
        return self("Cast", value, to=getattr(self.onnx.TensorProto, type_name))

    def as_floats(self, value: str) -> str:
        return self.cast(value, "FLOAT")

    def as_doubles(self, value: str) -> str:
        return self.cast(value, "DOUBLE")

    def as_integers(self, value: str) -> str:
        return self._integers.get(value) or self.cast(value, "INT64")

    def truth(self, condition: str) -> str:
        """Booleans as the floats 1 and 0."""
        self._booleans[floats := self.as_floats(condition)] = condition
        return floats

    def as_booleans(self, value: str) -> str:
        return self._booleans.get(value) or self.cast(value, "BOOL")

    def zeros(self, shape: str) -> str:
        return self("ConstantOfShape", shape)

    def size(self, value: str, axis: int) -> str:
        """As a vector of one."""
        return self("Shape", value, start=axis, end=axis + 1)

    def padded(self, value: str, axis: int, before: int, after: int) -> str:
        """With zeros. onnxruntime's optimizer misreads the axes of ONNX's Pad, and some releases fold it into pools."""

        def zeros(count: int) -> list[str]:
            shape = self("Shape", value, end=axis), [count], self("Shape", value, start=axis + 1)
            return [self("CastLike", self.zeros(self("Concat", *shape, axis=0)), value)] if count else []

        return self("Concat", *zeros(before), value, *zeros(after), axis=axis) if before or after else value

    def maximum(self, value: str, axes: list[int], **options: Any) -> str:
        """Of floats. ReduceMax may pass over NaN, but a sum of absolute values is NaN only if one of them is."""
        has_nan = self("IsNaN", self("ReduceL1", value, axes, **options))
        return self("Where", has_nan, np.nan, self("ReduceMax", value, axes, **options))

    def last_axis(self, value: str, start: int, stop: int) -> str:
        return self("Slice", value, [start], [stop], [-1])

    def checked(self, value: str, is_right: str, message: str, zero: float = 0.0) -> str:
        """The value, but the run fails unless `is_right` is all true. `zero` has the value's type.

        ONNX has no assertion. An index out of range stands in for one, and runtimes report the name of its node.
        """
        faults = self("ReduceMax", self.cast(self("Not", is_right), "INT32"), keepdims=0)
        return self("Add", value, self("Gather", [zero], faults, name=f"{message} ({self.new_name()})"))

    def either(self, condition: str, if_true: Branch, if_false: Branch) -> list[str]:
        """The results of one of two branches. The other is not run."""
        branches = {}
        for key, write in (("then_branch", if_true), ("else_branch", if_false)):
            branch = OnnxGraph(self)
            branches[key] = branch.giving(results := write(branch))
        return self.several(len(results), "If", condition, **branches)

    def giving(self, results: Sequence[str]) -> Any:
        """The finished subgraph with these outputs."""
        self._outputs += (self.onnx.helper.make_empty_tensor_value_info(self("Identity", value)) for value in results)
        return self.graph()

    def loop_input(self, type_name: str, shape: Sequence[int] | None = None) -> str:
        kind = getattr(self.onnx.TensorProto, type_name)
        self._inputs.append(self.onnx.helper.make_tensor_value_info(name := self.new_name(), kind, shape))
        return name

    def _described(self, name: str, shape: Sequence[int | None], steps: str, type_name: str = "FLOAT") -> Any:
        kind = getattr(self.onnx.TensorProto, type_name)
        return self.onnx.helper.make_tensor_value_info(name, kind, ["batch", *(size or steps for size in shape)])

    def input(self, name: str, shape: Sequence[int | None], is_integer: bool = False, is_double: bool = False) -> str:
        type_name = "INT64" if is_integer else "DOUBLE" if is_double else "FLOAT"
        self._inputs.append(self._described(name, shape, f"{name}_steps", type_name))
        if is_integer:
            self._integer_inputs.add(name)
        return name

    def floats_of(self, value: str) -> str:
        """For indices that the file takes as integers. Each branch casts them itself, or onnxruntime warns."""
        if value not in self._integer_inputs:
            return value
        self._integers[floats := self.as_floats(value)] = value
        return floats

    def optional_input(self, name: str) -> str:
        """An int64 for each sample. An input with an initializer is optional too, but onnxruntime warns of that."""
        helper = self.onnx.helper
        vector = helper.make_tensor_type_proto(self.onnx.TensorProto.INT64, ["batch"])
        self._inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(vector)))
        return name

    def output(
        self, name: str, value: str, shape: Sequence[int | None], is_double: bool = False, *, is_integer: bool = False
    ) -> None:
        self._nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self._used.add(value)
        type_name = "INT64" if is_integer else "DOUBLE" if is_double else "FLOAT"
        self._outputs.append(self._described(name, shape, f"{name}_steps", type_name))

    def graph(self) -> Any:
        constants = [each for each in self._constants.values() if each.name in self._used]
        return self.onnx.helper.make_graph(self._nodes, "jitnet", self._inputs, self._outputs, constants)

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
