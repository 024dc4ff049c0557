"""A classifier as an ONNX graph, from raw columns to probabilities and label."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.thresholds import Rule
from torchlogit.errors import ConfigError, MissingExtraError, listing
from torchlogit.features.table_encoder import TableEncoder
from torchlogit.features.terms import Category, Number
from torchlogit.runtime import files
from torchlogit.sources.cells import MISSING, whole_number

try:
    from onnx import TensorProto, checker, helper, numpy_helper
except ImportError as error:
    raise MissingExtraError("onnx", "onnx") from error


class _Graph:
    def __init__(self, taken: list[str]) -> None:
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.taken = set(taken)

    def unused(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        return name

    def input(self, name: str, kind: int, *width: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *width]))
        return name

    def __call__(self, operator: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        """Add a node. Operands are the names of earlier ones, or values."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = self.unused(name or f"{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))


def export_onnx(classifier: Classifier, path: files.PathLike) -> None:
    """Write a graph with the outputs `probabilities` and `label`.

    A table model takes each column by name, as a vector of doubles (NaN for missing) or of strings.
    An array model takes one matrix, `x`.
    """
    encoder, classes = classifier.encoder, classifier.classes
    weight = encoder.extend(classifier.weight).numpy().T
    if isinstance(encoder, TableEncoder):
        graph = _Graph(encoder.wanted())
        logits = _table_logits(graph, encoder, weight)
    else:
        graph = _Graph(["x"])
        x = graph.input(
            "x", TensorProto.FLOAT if classifier.float32 else TensorProto.DOUBLE, encoder.width
        )
        logits = graph("MatMul", graph("Cast", x, to=TensorProto.DOUBLE), weight)
    logits = graph("Add", logits, classifier.bias.numpy())

    probabilities, decisions = _decisions(graph, logits, classifier.rule)
    multilabel = classifier.structure.kind == "multilabel"
    labels = (
        np.array([0, 1])
        if multilabel
        else np.array(classes, object if isinstance(classes[0], str) else None)
    )
    outputs = [
        (
            graph("Identity", probabilities, name="probabilities"),
            TensorProto.DOUBLE,
            ["rows", len(classes)],
        ),
        (
            graph("Gather", labels, decisions, name="label"),
            helper.np_dtype_to_tensor_dtype(labels.dtype),
            ["rows", len(classes)][: 1 + multilabel],
        ),
    ]
    described = [helper.make_tensor_value_info(*output) for output in outputs]  # type: ignore[arg-type]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "torchlogit", graph.inputs, described),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)],
        ir_version=8,
        producer_name="torchlogit",
    )
    checker.check_model(model)
    files.write(path, model.SerializeToString())


def _table_logits(graph: _Graph, encoder: TableEncoder, weight: np.ndarray) -> str:
    if refused := [f.name for f in encoder.fields if f.kind in ("text", "date")]:
        raise ConfigError(
            f"Text and date columns cannot be exported to ONNX: {listing(refused)}. "
            "Train without them, or turn them into numbers first."
        )
    kinds: dict[type, Callable[..., str]] = {Number: _number, Category: _category}
    total = ""
    for column, span in zip(encoder.columns, encoder.spans().values(), strict=True):
        term = kinds[type(column)](graph, column, weight[span])
        total = graph("Add", total, term) if total else term
    return total


def _number(graph: _Graph, column: Number, weight: np.ndarray) -> str:
    cells = graph("Unsqueeze", graph.input(column.name, TensorProto.DOUBLE), [1])
    missing = graph("Not", graph("Equal", cells, cells))  # only NaN differs from itself
    filled = column.mean * weight[0] + weight[1:].sum(0)
    return graph("Where", missing, filled, graph("Mul", cells, weight[0]))


def _category(graph: _Graph, column: Category, weight: np.ndarray) -> str:
    """`weight` has a row for each kept level, then one for unseen levels."""
    slots: dict[str, int] = {}
    for level in column.levels:
        # ONNX cannot trim or fold text, so the usual spellings are listed.
        names = sorted(MISSING) if level is None else [level]
        names += [f"{level}.0"] if level and whole_number(level) is not None else []
        if level is None or not column.case_sensitive:
            names += [
                change(n)
                for n in names
                for change in (str.lower, str.upper, str.title, str.capitalize)
            ]
        slots |= {
            form: column.slot(level) for n in names for form in (n, f" {n}", f"{n} ", f" {n} ")
        }
    places = graph(
        "LabelEncoder",
        graph.input(column.name, TensorProto.STRING),
        domain="ai.onnx.ml",
        keys_strings=list(slots),
        values_int64s=list(slots.values()),
        default_int64=len(weight) - 1,
    )
    return graph("Gather", np.pad(weight, ((0, 1), (0, 0))), places)  # slot -1 is the reference


def _decisions(graph: _Graph, logits: str, rule: Rule) -> tuple[str, str]:
    structure = rule.structure

    def log_sigmoid(z: str) -> str:  # onnxruntime's own is float32 only
        tail = graph("Log", graph("Add", graph("Exp", graph("Neg", graph("Abs", z))), 1.0))
        return graph("Sub", graph("Min", z, 0.0), tail)

    if structure.thresholded:
        p = graph("Exp", log_sigmoid(logits))
        cut = torch.tensor(rule.thresholds, dtype=torch.float64).logit().numpy()
        yes = graph("Cast", graph("Greater", logits, cut), to=TensorProto.INT64)
        if structure.kind == "multilabel":
            return p, yes
        return graph("Concat", graph("Sub", 1.0, p), p, axis=1), graph("Squeeze", yes, [1])
    if structure.kind != "softmax":
        signs = structure.signs(torch.device("cpu")).double().numpy().T
        scores = graph("MatMul", log_sigmoid(logits), signs.clip(min=0))
        if structure.kind == "nested":
            scores = graph(
                "Add",
                scores,
                graph("MatMul", log_sigmoid(graph("Neg", logits)), (-signs).clip(min=0)),
            )
        logits = scores
    weighted = graph("Add", logits, np.log(rule.class_weights or [1.0]))
    return graph("Softmax", logits, axis=1), graph("ArgMax", weighted, axis=1, keepdims=0)
