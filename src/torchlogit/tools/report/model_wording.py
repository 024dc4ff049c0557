"""What the report and the terminal say about a model and its coefficients."""

from typing import TYPE_CHECKING

from torchlogit.errors import count, listing, quote
from torchlogit.results.classifier.analysis import Analysis
from torchlogit.results.classifier.classifier import Classifier

if TYPE_CHECKING:
    import polars as pl

_MOST_SHARES = 5  # of a prior, in one sentence
_STATISTICS = {
    "log_likelihood": "Log-likelihood",
    "null_log_likelihood": "  of the intercept alone",
    "aic": "AIC",
    "bic": "BIC",
    "mcfadden_r2": "McFadden's R2",
    "lr_statistic": "Likelihood-ratio test",
    "lr_df": "  degrees of freedom",
    "lr_p": "  p",
}


def describe(classifier: Classifier) -> str:
    settings = classifier.settings
    features = count(classifier.encoder.width, "feature")
    text = f"{classifier.family.title} logistic regression on {features}"
    # Nothing is known of the penalties of a model that was trained elsewhere.
    if classifier.history or classifier.weight_decay or classifier.l1:
        text += f", with weight decay {classifier.weight_decay:.3g}"
    if classifier.l1:
        kind = "group lasso" if settings.get("l1_groups") else "L1"
        text += f" and {kind} penalty {classifier.l1:.3g}"
    if own := classifier.label_penalties:
        text += (
            f" as the best for all labels. Each has its own, from {min(own):.3g} to {max(own):.3g}"
        )
    if classifier.unpenalized:
        text += f", but no penalty on {listing(classifier.unpenalized)}"
    if most := settings.get("max_features"):
        text += f". It was allowed {count(most, 'column')}"
    if classifier.l1 or most:
        text += f". It uses {count(int(classifier.weight.any(0).sum()), 'feature')}"
    if bounds := settings.get("bounds"):
        bounded = listing(bounds) if isinstance(bounds, dict) else "all features"
        text += f". The coefficients of {bounded} are bounded"
    if classifier.prior:
        shares = zip(classifier.classes, classifier.prior, strict=True)
        named = [f"{quote(label)} {share:.3g}" for label, share in shares][:_MOST_SHARES]
        text += f". Its intercept is moved to shares of {', '.join(named)}"
        text += " and so on" * (len(classifier.prior) > _MOST_SHARES)
    if not (classifier.intercept or classifier.family.in_sets):
        text += ". It has no intercept"
    return f"{text}."


def statistics(classifier: Classifier, errors: str | None) -> list[list[str]]:
    """The likelihood-ratio test takes rows to be independent, so it never joins clustered ones."""
    clustered = (errors or classifier.default_errors) == "cluster"
    names = _STATISTICS
    if not classifier.intercept:
        names = names | {"null_log_likelihood": "  of the null model"}
    return [
        [names.get(key, key.capitalize()), f"{value:.6g}"]
        for key, value in classifier.statistics.items()
        if not (clustered and key.startswith("lr_"))
    ]


def coefficient_table(
    classifier: Classifier, table: "pl.DataFrame"
) -> tuple[list[str], list[list[str]], int]:
    """The heading and rows for a `summary`, and how many of the columns are text."""
    texts = [name for name in ("class", "term", "reference") if name in table.columns]
    texts = texts[classifier.family.has_positive :]  # whose one class the notes have named
    numbers = ["coef", "se", "z", "p", "odds_ratio", "odds_low", "odds_high"]
    if not classifier.standard_errors:
        numbers = ["coef", "odds_ratio"]
    rows = [
        [cell_text(value) for value in row] for row in table.select(*texts, *numbers).iter_rows()
    ]
    return [*texts, *numbers], rows, len(texts)


def coefficient_notes(classifier: Classifier, errors: str | None, level: float) -> list[str]:
    notes, family = [], classifier.family
    if family.in_sets:
        notes.append("Log-odds of being chosen, against another row of the same set.")
    elif family.ordered:
        notes.append(
            f"Log-odds of a higher class, in the order {listing(classifier.classes)}. A cutpoint "
            "A|B is the log-odds of A or lower, where every feature is zero."
        )
    elif family.has_positive or family.relative:
        subject = quote(classifier.positive) if family.has_positive else "each class"
        empty = classifier.empty_classes * family.relative
        first = next(label for at, label in enumerate(classifier.classes) if at not in empty)
        base = first if classifier.base_class is None else classifier.base_class
        notes.append(f"Log-odds of {subject} against {quote(base)}.")
    if classifier.standard_errors:
        kind = "profile interval" if Analysis.of(classifier, errors).is_profiled else "interval"
        errors = errors or classifier.default_errors
        if "classical" not in classifier.standard_errors:
            errors += ", design-based for survey weights"
        if errors == "cluster" and "clusters" in classifier.statistics:
            errors += (
                f", with Student's t for {count(int(classifier.statistics['clusters']), 'cluster')}"
            )
        notes.append(
            f"Standard errors: {errors}. odds_low and odds_high bound the {100 * level:g}% "
            f"{kind} of the odds ratio."
        )
    return notes


def cell_text(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)
