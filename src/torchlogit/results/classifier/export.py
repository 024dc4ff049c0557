"""A classifier as an ONNX graph, from raw columns to probabilities and label."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchlogit.data.sources.missing import marks_as_numbers
from torchlogit.errors import MissingExtraError
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.rule import Rule
from torchlogit.runtime import files

try:
    from onnx import NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper
except ImportError as error:
    raise MissingExtraError("onnx", "onnx") from error

# Versions with every operator that we use, and old enough for runtimes in wide use to load.
_OPSETS = {"": 17, "ai.onnx.ml": 2}
_SET_OPSET = {"": 18}  # the first with a largest value for each set
_IR_VERSION = 8

_ROWS = "rows"  # the dimension that is left open
_ACROSS = 1  # the axis of a row's features, outputs or classes


def export_onnx(classifier: Classifier, path: files.PathLike) -> None:
    """Write a graph with the outputs `probabilities` and `label`.

    A table model takes each column by name, as a vector of doubles (NaN for missing) or of strings.
    An array model takes one matrix, `x`. A model with an offset also takes that, as a vector of
    doubles under its column's name, or as `offset`. A choice takes its sets likewise, as strings.
    """
    encoder = classifier.encoder
    offset_input = _offset_input(classifier)
    choice_input = classifier.data_spec.columns.get("choice") or _unused(
        "choice", {*encoder.wanted()}
    )
    inputs = [*encoder.wanted(), choice_input, *([] if offset_input is None else [offset_input])]
    graph = _Graph(inputs, classifier.data_spec.read.missing or [], float32=classifier.float32)

    weight = encoder.extend(classifier.weight).numpy().T
    logits = graph.node("Add", encoder.onnx(graph, weight), classifier.bias.numpy())
    if offset_input is not None:
        logits = graph.node("Add", logits, graph.numbers(offset_input))

    if classifier.family.in_sets:
        probabilities, decisions = _by_set(graph, logits, graph.strings(choice_input))
    elif classifier.family.thresholded:
        probabilities, decisions = _by_threshold(graph, logits, classifier.rule)
    else:
        probabilities, decisions = _by_likeliest_class(graph, logits, classifier.rule)
    _add_outputs(graph, probabilities, decisions, classifier)
    files.write(path, graph.serialised())


class _Graph:
    """The `Graph` that encoders and terms add to."""

    def __init__(self, reserved: Iterable[str], missing_marks: list[str], *, float32: bool) -> None:
        """`reserved` names may become inputs, so nothing else takes them."""
        self._reserved = set(reserved)
        self.missing_marks = missing_marks
        self._matrix_type = TensorProto.FLOAT if float32 else TensorProto.DOUBLE
        self._opsets = _OPSETS
        self._nodes: list[NodeProto] = []
        self._inputs: dict[str, ValueInfoProto] = {}
        self._outputs: list[ValueInfoProto] = []

    def numbers(self, column: str) -> str:
        cells = self._input(column, TensorProto.DOUBLE)
        if self._inputs[column].type.tensor_type.elem_type == TensorProto.STRING:
            cells = self.node("Cast", cells, to=TensorProto.DOUBLE)  # it is also a category
        marks = marks_as_numbers(self.missing_marks)
        rounded = np.array(marks, np.float32).tolist()  # as a column may have them
        for mark in sorted({*marks, *rounded}):
            cells = self.node("Where", self.node("Equal", cells, mark), np.nan, cells)
        return self.node("Unsqueeze", cells, [_ACROSS])

    def strings(self, column: str) -> str:
        return self._input(column, TensorProto.STRING)

    def matrix(self, width: int) -> str:
        x = self._input("x", self._matrix_type, width)
        return self.node("Cast", x, to=TensorProto.DOUBLE)

    def node(self, operator: str, *operands: ArrayLike, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = _unused(f"{operator}_{len(self._nodes)}", self._reserved)
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def numbered(self, values: str) -> str:
        """Return for each value its index among the different ones."""
        results = [_unused(f"Unique_{len(self._nodes)}_{at}", self._reserved) for at in range(3)]
        self._nodes.append(helper.make_node("Unique", [values], results))
        self._opsets = _OPSETS | _SET_OPSET
        return results[-1]

    def log_sigmoid(self, z: str) -> str:
        # min(z, 0) - log(1 + exp(-|z|)), because onnxruntime's own sigmoid is float32 only.
        decay = self.node("Exp", self.node("Neg", self.node("Abs", z)))
        tail = self.node("Log", self.node("Add", decay, 1.0))
        return self.node("Sub", self.node("Min", z, 0.0), tail)

    def output(self, name: str, value: str, element_type: int, *widths: int) -> None:
        name = _unused(name, self._reserved)
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, element_type, [_ROWS, *widths]))

    def serialised(self) -> bytes:
        inputs = list(self._inputs.values())
        model = helper.make_model(
            helper.make_graph(self._nodes, "torchlogit", inputs, self._outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in self._opsets.items()],
            ir_version=_IR_VERSION,
            producer_name="torchlogit",
        )
        checker.check_model(model)
        return model.SerializeToString()

    def _input(self, name: str, element_type: int, *widths: int) -> str:
        if name not in self._inputs:
            self._inputs[name] = helper.make_tensor_value_info(name, element_type, [_ROWS, *widths])
        return name

    def _constant(self, value: ArrayLike) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value)))


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _offset_input(classifier: Classifier) -> str | None:
    """The name of the input that holds the offset, if the model has one."""
    offset = classifier.data_spec.offset
    if not classifier.data_spec.has_offset:
        return None
    if isinstance(offset, str):
        return offset
    return _unused("offset", set(classifier.encoder.wanted()))  # a feature may have that name


def _by_threshold(graph: _Graph, logits: str, rule: Rule) -> tuple[str, str]:
    """The probabilities and decisions of a binary or multi-label model."""
    positive = graph.node("Exp", graph.log_sigmoid(logits))
    cuts = torch.tensor(rule.thresholds, dtype=torch.float64).logit().numpy()
    decisions = graph.node("Cast", graph.node("Greater", logits, cuts), to=TensorProto.INT64)
    if not rule.family.exclusive:
        return positive, decisions
    negative = graph.node("Sub", 1.0, positive)
    probabilities = graph.node("Concat", negative, positive, axis=_ACROSS)
    return probabilities, graph.node("Squeeze", decisions, [_ACROSS])


def _by_set(graph: _Graph, logits: str, names: str) -> tuple[str, str]:
    """The probabilities and decisions of rows that compete with those of the same name."""
    scores, sets = graph.node("Squeeze", logits, [_ACROSS]), graph.numbered(names)
    rows = graph.node("Shape", scores)

    def over_set(values: str, reduction: str, start: float) -> str:
        blank = graph.node("Expand", start, rows)
        return graph.node(
            "Gather", graph.node("ScatterElements", blank, sets, values, reduction=reduction), sets
        )

    odds = graph.node("Exp", graph.node("Sub", scores, over_set(scores, "max", -np.inf)))
    chosen = graph.node("Unsqueeze", graph.node("Div", odds, over_set(odds, "add", 0.0)), [_ACROSS])
    places = graph.node("CumSum", graph.node("Expand", 1.0, rows), 0, reverse=1)
    places = graph.node("Mul", places, graph.node("Floor", odds))  # which is 1 for the highest
    first = graph.node("Equal", places, over_set(places, "max", 0.0))
    probabilities = graph.node("Concat", graph.node("Sub", 1.0, chosen), chosen, axis=_ACROSS)
    return probabilities, graph.node("Cast", first, to=TensorProto.INT64)


def _by_likeliest_class(graph: _Graph, logits: str, rule: Rule) -> tuple[str, str]:
    """The probabilities and decisions of a model with more than two classes."""
    scores = rule.family.onnx_class_logits(graph, logits)
    probabilities = graph.node("Softmax", scores, axis=_ACROSS)
    weighted = graph.node("Add", scores, np.log(rule.class_weights or [1.0]))
    return probabilities, graph.node("ArgMax", weighted, axis=_ACROSS, keepdims=0)


def _add_outputs(graph: _Graph, probabilities: str, decisions: str, classifier: Classifier) -> None:
    classes = classifier.classes
    graph.output("probabilities", probabilities, TensorProto.DOUBLE, len(classes))
    if not classifier.family.exclusive:
        graph.output("label", decisions, TensorProto.INT64, len(classes))
        return
    labels = np.array(classes, object if isinstance(classes[0], str) else None)
    label_type = helper.np_dtype_to_tensor_dtype(labels.dtype)
    graph.output("label", graph.node("Gather", labels, decisions), label_type)
