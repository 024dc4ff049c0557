"""Starting from a model that was fitted before."""

from torch import Tensor

from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.sources.cells import places_of
from torchlogit.errors import ConfigError, count, listing
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.keywords import Label
from torchlogit.results.classifier.classifier import Classifier, load


def start_from(init: Classifier | str, prepared: Prepared, classes: list[Label]) -> Tensor:
    """The theta nearest to `init`. Features match by name, and one that it lacks starts at zero."""
    model = load(init) if isinstance(init, str) else init
    weight, bias = _by_class(model, prepared, classes)
    weight, bias = _by_feature(model, weight, bias, prepared)
    device = prepared.problem.rows.device
    return prepared.problem.theta(weight.to(device), bias.to(device))


def _by_class(model: Classifier, prepared: Prepared, classes: list[Label]) -> tuple[Tensor, Tensor]:
    """The model's weight and bias, with its outputs in the order of `classes`."""
    family, places = prepared.family, places_of(classes, model.classes)
    if model.family.name != family.name:
        raise ConfigError(f"init is a {model.family.name} model, but this is {family.name}.")
    if not len(places) == len(classes) == len(model.classes):
        raise ConfigError(
            f"init has the classes {listing(model.classes)}, but the data has {listing(classes)}."
        )
    order = [places[label] for label in classes]
    weight, bias = (
        family.adopted(model.family, order, each) for each in (model.weight, model.bias)
    )
    if weight is None or bias is None:
        raise ConfigError("init has another order or nesting of the classes than this fit has.")
    return weight, bias


def _by_feature(
    model: Classifier, weight: Tensor, bias: Tensor, prepared: Prepared
) -> tuple[Tensor, Tensor]:
    encoder = prepared.encoder
    if isinstance(encoder, ArrayEncoder) or isinstance(model.encoder, ArrayEncoder):
        if encoder.width != model.encoder.width:
            theirs = count(model.encoder.width, "feature")
            raise ConfigError(f"init has {theirs}, but the data has {encoder.width:,}.")
        return weight, bias
    places = {name: place for place, name in enumerate(model.feature_names)}
    shared = {at: places[name] for at, name in enumerate(encoder.names) if name in places}
    if not shared:
        raise ConfigError(
            f"init has none of the data's features. Its own are {listing(model.feature_names, 5)}."
        )
    matched = weight.new_zeros(len(weight), encoder.width)
    matched[:, list(shared)] = weight[:, list(shared.values())]
    for others, (_, name, place, _) in encoder.categories():
        if place is None and name in places:  # a level dropped here passes its weight to the bias
            matched[:, others] -= weight[:, places[name], None]
            bias = bias + weight[:, places[name]]
    return matched, bias
