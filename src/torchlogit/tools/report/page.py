"""One self-contained HTML page."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import polars as pl
import torch

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.overlap import refuse_overlap
from torchlogit.errors import LeakWarning, muted, printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.thresholds import Threshold
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL
from torchlogit.results.metrics.confusion import amount
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.inputs import chosen
from torchlogit.runtime import files
from torchlogit.tools.plots.boundary import at_threshold
from torchlogit.tools.plots.cells import MOST_NUMBERED
from torchlogit.tools.report import model_wording, wording
from torchlogit.tools.report.alarms import alarms
from torchlogit.tools.report.figures import decision_figures, model_figures
from torchlogit.tools.report.slider import slider_counts

_MOST_ROWS = 200  # of any table, so that the page stays small
_MOST_UNSORTED = 20  # with more classes than can be read through, the weakest come first
_MOST_RESAMPLED_GROUPS = 20  # the largest get intervals, which take a fifth of a second for each

# A resample of fewer rows is quicker, but it must hold enough of a rare class.
_RESAMPLED_ROWS, _RESAMPLED_OF_RAREST, _MOST_RESAMPLED = 4000, 50, 50_000


def write_report(
    classifier: Classifier,
    data: Any,
    y: Any = None,
    *,
    path: files.PathLike,
    threshold: Threshold | None = None,
    **how: Any,
) -> None:
    """Score `classifier` on labelled data, and write the report to `path`.

    `threshold` and `how`, such as `sample_weight`, are those of `Classifier.evaluate`.
    """
    refuse_overlap([path], [data, y])
    classifier = at_threshold(classifier, threshold)
    data = classifier.labelled(data, y, **how)
    scored = classifier.scored(data)
    files.write(path, render(classifier, data, scored, scored.results()))


def render(
    classifier: Classifier,
    data: LabelledData,
    scored: Scored,
    results: dict[str, Any],
    notes: Sequence[Warning] = (),
) -> str:
    if "scored_on" not in results and classifier.trained_on(data):
        results = {"scored_on": "source"} | results
    one_class = scored.family.has_positive
    binary = one_class and not scored.family.in_sets  # which has no threshold
    unnumbered = len(scored.classes) > MOST_NUMBERED and scored.family.exclusive
    leaks = [str(note) for note in notes if isinstance(note, LeakWarning)]
    other_notes = [str(note) for note in notes if not isinstance(note, LeakWarning)]
    main = wording.main_metrics(results)
    bounds = results.get("intervals") or scored.intervals(
        USUAL_LEVEL, main, _resampled_rows(scored)
    )
    return _template().render(
        classifier=classifier,
        source=data.name.replace("\\", "/").rpartition("/")[2],
        headline=wording.headline(results),
        label_notes=wording.label_notes(scored),
        alarms=leaks + alarms(scored, results, bounds, intercept=classifier.intercept),
        notes=other_notes[:_MOST_ROWS],
        results=results,
        metrics=wording.metric_table(results),
        names=wording.NAMES,
        goal=wording.goal(results),
        main=main,
        bounds=bounds,
        grouped=scored.sampling.units is not None,
        level=results.get("interval_level", USUAL_LEVEL),
        figures=decision_figures(classifier, data, scored),
        model_figures=model_figures(classifier, data),
        gains=wording.gains_table(scored) if binary and results["tp"] + results["fn"] else None,
        subgroups=_subgroup_table(scored, results) if "groups" in results else None,
        slider=slider_counts(scored) if binary else None,
        per_class=[] if one_class else _class_rows(scored),
        weakest_first=len(scored.classes) > _MOST_UNSORTED,
        confusions=wording.worst_confusions(scored) if unnumbered else [],
        model=model_wording.describe(classifier),
        odds=_odds_ratios(classifier),
        odds_notes=model_wording.coefficient_notes(classifier, None, USUAL_LEVEL),
        columns=classifier.encoder.describe(),
        most=_MOST_ROWS,
        resampled_groups=_MOST_RESAMPLED_GROUPS,
        has_curves=classifier.encoder.bases().any(),
    )


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("torchlogit.tools.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters |= {
        "printable": printable,
        "number": wording.number,
        "interval": wording.interval,
        "amount": amount,
    }
    return environment.get_template("report.html")


def _odds_ratios(classifier: Classifier) -> tuple[list[str], list[list[str]], int] | None:
    if not classifier.standard_errors:
        return None
    return model_wording.coefficient_table(
        classifier, _with_whole_curves(classifier).head(_MOST_ROWS)
    )


def _with_whole_curves(classifier: Classifier) -> pl.DataFrame:
    """Return the summary with a line for each curve and its test, in place of its basis."""
    summary, encoder = classifier.summary(), classifier.encoder
    bases = torch.from_numpy(encoder.bases())
    if not (bases.any() and classifier.covariances):
        return summary
    curves = encoder.owners()[: encoder.width][bases].unique().tolist()
    tests = classifier.anova()[curves].select("term", "p").fill_nan(None)
    plain = summary.filter(~pl.col("term").is_in(chosen(encoder.names, bases)))
    return pl.concat([tests, plain], how="diagonal")


def _subgroup_table(scored: Scored, results: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the table with intervals for the largest groups, if not all have them already."""
    if "intervals" in results:
        return wording.subgroup_table(results)
    groups, parts = dict(results["groups"]), scored.by_subgroup()
    largest = sorted(groups, key=lambda level: -groups[level]["rows"])[:_MOST_RESAMPLED_GROUPS]
    for level in largest:
        part, names = parts[level], wording.subgroup_metrics(results)
        with muted():  # a small group lacks some class as a matter of course
            bounds = part.intervals(USUAL_LEVEL, names, _resampled_rows(part))
        groups[level] = groups[level] | {"intervals": bounds}
    return wording.subgroup_table(results | {"groups": groups})


def _resampled_rows(scored: Scored) -> int:
    support = scored.confusion.cells.support()
    rarest = float(support[support > 0].min() / support.sum()) if support.any() else 1.0
    wanted = _RESAMPLED_OF_RAREST / rarest if scored.family.has_positive else 0
    return int(min(_MOST_RESAMPLED, max(_RESAMPLED_ROWS, wanted)))


def _class_rows(scored: Scored) -> list[dict[str, object]]:
    places = list(range(len(scored.classes)))
    if len(places) > _MOST_UNSORTED:
        places = scored.class_values("f1").nan_to_num(-1).argsort().tolist()
    rows = []
    for place in places[:_MOST_ROWS]:
        values = {name: float(each[place]) for name, each in scored.per_class.items()}
        rows.append({"label": scored.classes[place], **values})
    return rows
