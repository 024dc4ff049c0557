"""Ordered outcomes, choices, ratings and constraints, on real data."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special
from sklearn.preprocessing import scale

import torchlogit
from benchmarks import real_data
from benchmarks.timing import Result, best_time, peer_time

_EQUAL = 1e-6  # how near our objective a peer must end, relatively
_TOLERANCES = [10.0**-digits for digits in range(3, 13)]  # a peer gets the loosest that does
_SETS, _GAMES, _ITEMS = 100_000, 1_000_000, 200
_KEPT = 20  # columns
_GROUP_SHARE = 50  # of the smallest l1 that keeps every group at zero
GRADES = ["Fair", "Good", "Very Good", "Premium", "Ideal"]  # of a diamond's cut
_R = """
suppressMessages({{library(MASS); library(survival)}})
rows <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
fit <- function() {then}({call})
cat(min(replicate(2, system.time(fit())[["elapsed"]])), logLik({call}))
"""


def in_r(table: pd.DataFrame, call: str, log_likelihood: float, then: str = "summary") -> float:
    """Return the seconds of a call and `then` of another on its result, or infinity without R."""
    if not shutil.which("Rscript"):
        return np.inf
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(rows := Path(folder, "rows.csv"), index=False)
        (script := Path(folder, "time.R")).write_text(
            "options(digits = 12)" + _R.format(call=call, then=then)
        )
        seconds, theirs = map(float, subprocess.check_output(["Rscript", script, rows]).split())
    assert abs(theirs / log_likelihood - 1) < _EQUAL, (theirs, log_likelihood)
    return seconds


def _fastest(work: str, ours: float, peers: dict[str, float]) -> Result:
    """Name the slower peers too."""
    first, *others = sorted(peers, key=peers.__getitem__)
    beside = "".join(f"; {name} takes {peers[name]:.3g} s" for name in others)
    return Result(work + beside, ours, first, peers[first])


def _diamonds() -> tuple[pd.DataFrame, str]:
    table = real_data.r_table("ggplot2/diamonds")
    table = table.assign(grade=table["cut"].map(GRADES.index), price=np.log(table["price"]))
    return table, "carat + color + clarity + depth + table + price"


def _lectures() -> tuple[pd.DataFrame, str]:
    table = real_data.r_table("lme4/InstEval")
    levels = {name: "l" + table[name].astype(str) for name in ("studage", "lectage", "dept")}
    return table.assign(grade=table["y"], **levels), "studage + lectage + dept + service"


def ordinal(read: Callable[[], tuple[pd.DataFrame, str]]) -> Result:
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    table, terms = read()
    formula = f"grade ~ {terms}"
    fit = partial(torchlogit.fit, table, formula=formula, multiclass="ordinal", weight_decay=0)
    ours, fitted = best_time(lambda: (fitted := fit(), fitted.summary())[0])
    likelihood = fitted.statistics["log_likelihood"]
    model = partial(OrderedModel.from_formula, formula, table, distr="logit")
    theirs, found = best_time(lambda: model().fit(method="bfgs", maxiter=2000, disp=False), 1)
    assert abs(found.llf / likelihood - 1) < _EQUAL
    polr = in_r(table, f"polr(factor(grade) ~ {terms}, rows, Hess = TRUE)", likelihood)
    work = f"{len(table):,} rows, {fitted.encoder.width} features, with errors"
    return _fastest(work, ours, {"`MASS::polr`": polr, "`OrderedModel`": theirs})


def matched_flights() -> pd.DataFrame:
    """Each late flight with one to four that were on time, from the same airport on that day."""
    flown = real_data.r_table("nycflights13/flights").dropna(subset="arr_delay")
    flown = flown.assign(late=(flown["arr_delay"] > 0).astype(int))
    flown["stratum"] = flown.groupby(["month", "day", "origin"]).ngroup()
    controls = flown[flown["late"] == 0].sort_values("stratum")
    cases = flown[(flown["late"] == 1) & flown["stratum"].isin(controls["stratum"])]
    cases, random = cases.sample(_SETS, random_state=0), np.random.default_rng(0)
    sets = np.repeat(np.arange(_SETS), random.integers(1, 5, _SETS))
    ends = (controls["stratum"].searchsorted(cases["stratum"], side) for side in ("left", "right"))
    drawn = controls.iloc[random.integers(*(each[sets] for each in ends))]
    table = pd.concat([cases.assign(set=np.arange(_SETS)), drawn.assign(set=sets)])
    return table[["late", "set", "carrier", "hour", "distance", "air_time"]].sort_values("set")


def choice() -> Result:
    table, terms = matched_flights(), "carrier + hour + distance + air_time"
    options = {"formula": f"late ~ {terms}", "choice": "set", "weight_decay": 0}
    ours, fitted = best_time(
        lambda: (fitted := torchlogit.fit(table, **options), fitted.summary())[0]
    )
    likelihood = fitted.statistics["log_likelihood"]
    calls = {
        f"`clogit`{name}": f"clogit(late ~ {terms} + strata(set), rows{more})"
        for name, more in (("", ""), (" by Breslow's method", ", method = 'breslow'"))
    }
    peers = {name: in_r(table, call, likelihood) for name, call in calls.items()}
    return _fastest(f"{_SETS:,} sets of 2 to 5, {fitted.encoder.width} features", ours, peers)


def film_games() -> pd.DataFrame:
    """Pairs of the most rated films, each won by the one that the same viewer rated higher."""
    rated = real_data.r_table("dslabs/movielens")
    rated = rated[rated["movieId"].isin(rated["movieId"].value_counts().index[:_ITEMS])]
    rated = rated.assign(film=rated["title"] + " " + rated["year"].astype(str))
    games = rated.merge(rated, on="userId").query("movieId_x != movieId_y")
    games = games.sample(_GAMES, random_state=0)
    outcome = (np.sign(games["rating_x"] - games["rating_y"]) + 1) / 2
    return pd.DataFrame({"first": games["film_x"], "second": games["film_y"], "outcome": outcome})


def ratings() -> Result:
    """Neither peer takes a tie, so each game is two, and a tie is a win each."""
    import choix
    from sklearn.linear_model import LogisticRegression

    games = film_games()
    ours, table = best_time(partial(torchlogit.ratings, *(games[name] for name in games)))
    y = games["outcome"].to_numpy()

    def sides() -> tuple[np.ndarray, np.ndarray]:
        codes, names = pd.factorize(pd.concat([games["first"], games["second"]]))
        return codes.reshape(2, -1).T, names

    def loss(values: np.ndarray) -> float:
        logits = values[pairs[:, 0]] - values[pairs[:, 1]]
        return float((np.logaddexp(0, logits) - y * logits).mean())

    def by_scikit_learn(tolerance: float) -> np.ndarray:
        parts = np.tile([1.0, -1.0], len(y)), sides()[0].ravel(), np.arange(0, 2 * len(y) + 1, 2)
        x, tied = sparse.csr_array(parts), y == 0.5
        rows = sparse.vstack([x, x[tied]]), np.r_[y > 0, np.zeros(tied.sum())]
        model = LogisticRegression(C=np.inf, fit_intercept=False, tol=tolerance, max_iter=1000)
        values = model.fit(*rows, np.r_[1 - tied / 2, np.full(tied.sum(), 0.5)]).coef_[0]
        chances = special.expit(x @ values)
        np.linalg.pinv((x.T @ (x * (chances * (1 - chances))[:, None])).toarray())  # for intervals
        return values

    def by_choix() -> np.ndarray:
        first, second = sides()[0].T
        wins = np.zeros((_ITEMS, _ITEMS))
        np.add.at(wins, (first, second), y)
        np.add.at(wins, (second, first), 1 - y)
        return choix.ilsr_pairwise_dense(wins)

    def by_choix_from_games() -> np.ndarray:
        pairs = sides()[0]
        won = [pairs[y > 0], pairs[y == 1], pairs[y < 1, ::-1], pairs[y == 0, ::-1]]
        return choix.ilsr_pairwise(_ITEMS, np.concatenate(won).tolist())

    pairs, names = sides()
    best = loss(table.to_pandas().set_index("item")["rating"][names].to_numpy())
    tolerance = next(t for t in _TOLERANCES if loss(by_scikit_learn(t)) <= best * (1 + _EQUAL))
    assert loss(by_choix()) <= best * (1 + _EQUAL)
    peers = {
        "scikit-learn": peer_time(partial(by_scikit_learn, tolerance)),
        "choix on a list of games, with no intervals": best_time(by_choix_from_games, 1)[0],
        "choix on a matrix of wins, with no intervals": best_time(by_choix)[0],
    }
    return _fastest(f"{_GAMES:,} games of {_ITEMS} films, by name", ours, peers)


def _splined() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    table = real_data.r_table("modeldata/cells").drop(columns="case")
    return _by_terms(table, "class", splines=4)


def _levelled() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _by_terms(real_data.flight_table().drop(columns="tailnum")[::3], "late")


def _by_terms(table: pd.DataFrame, target: str, **options: int) -> tuple[np.ndarray, ...]:
    """Return standardised features, labels, and the term of each feature."""
    fitted = torchlogit.fit(table, target=target, **options)
    x = fitted.encode(table).double().numpy()
    groups = fitted.encoder.owners()[: x.shape[1]].numpy()
    return (x - x.mean(0)) / x.std(0), (table[target] == fitted.positive).to_numpy(float), groups


def _genes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data = real_data.workload("genes")
    return data.x.astype(np.float64), data.y.astype(float), np.arange(data.x.shape[1]) // 5


def group_lasso(read: Callable[[], tuple[np.ndarray, ...]]) -> Result:
    import adelie

    x, y, groups = read()
    roots, by_columns = np.sqrt(np.bincount(groups)), np.asfortranarray(x)
    l1 = (np.sqrt(np.bincount(groups, (x.T @ (y - y.mean()) / len(y)) ** 2)) / roots).max()
    l1 /= _GROUP_SHARE

    def objective(weight: np.ndarray, bias: float) -> float:
        logits = x @ weight + bias
        norms = np.sqrt(np.bincount(groups, weight**2))
        return (np.logaddexp(0, logits) - y * logits).mean() + l1 * roots @ norms

    def by_adelie(tolerance: float, threads: int) -> "adelie.state.base":
        return adelie.grpnet(
            by_columns,
            adelie.glm.binomial(y),
            groups=np.unique(groups, return_index=True)[1],
            lmda_path=[l1],
            tol=tolerance,
            irls_tol=tolerance,
            early_exit=False,
            progress_bar=False,
            n_threads=threads,
        )

    def is_equal(tolerance: float) -> bool:
        state = by_adelie(tolerance, 1)
        found = len(state.intercepts) and objective(state.betas.toarray()[-1], state.intercepts[-1])
        return bool(found) and found <= best * (1 + _EQUAL)

    fit = partial(torchlogit.fit, x, y, l1=l1, l1_groups=groups, standardize=False)
    fit()  # which compiles
    ours, fitted = best_time(fit)
    best = objective(fitted.weight[0].numpy(), float(fitted.bias))
    tolerance = next(filter(is_equal, _TOLERANCES), None)
    theirs = min(best_time(partial(by_adelie, tolerance or _TOLERANCES[-1], n))[0] for n in (1, 2))
    work = f"{len(y):,} x {x.shape[1]:,} in {len(roots):,} groups"
    return Result(work, ours, "adelie", theirs, at_least=tolerance is None)


def _caravan() -> tuple[np.ndarray, np.ndarray]:
    table = real_data.r_table("ISLR/Caravan")
    y = (table.pop("Purchase") == "Yes").to_numpy(float)
    return scale(table), y


def _shirts() -> tuple[np.ndarray, np.ndarray]:
    x, y = real_data.fashion()
    rows = np.isin(y, (0, 6))  # T-shirts and shirts
    return scale(x[rows].astype(np.float64)), (y[rows] > 0).astype(float)


def bounded(read: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Result:
    """No coefficient may be negative."""
    from glum import GeneralizedLinearRegressor

    x, y = read()
    decay, width = 1 / len(y), x.shape[1]

    def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        weight, logits = theta[:-1], x @ theta[:-1] + theta[-1]
        errors = (special.expit(logits) - y) / len(y)
        value = (np.logaddexp(0, logits) - y * logits).mean() + decay / 2 * weight @ weight
        return value, np.append(errors @ x + decay * weight, errors.sum())

    def by_scipy(tolerance: float) -> np.ndarray:
        limits, options = [(0, None)] * width + [(None, None)], {"ftol": tolerance, "gtol": 0}
        start = np.zeros(width + 1)
        return optimize.minimize(objective, start, jac=True, bounds=limits, options=options).x

    def by_glum(tolerance: float) -> np.ndarray:
        options = {"alpha": decay, "lower_bounds": np.zeros(width), "gradient_tol": tolerance}
        model = GeneralizedLinearRegressor(family="binomial", **options).fit(x, y)
        return np.append(model.coef_, model.intercept_)

    fit = partial(torchlogit.fit, x, y, bounds=[0, None], standardize=False)
    fit()  # which compiles
    ours, fitted = best_time(fit)
    enough = objective(np.append(fitted.weight, fitted.bias))[0] * (1 + _EQUAL)
    peers = {}
    for name, peer in {"SciPy's L-BFGS-B": by_scipy, "glum": by_glum}.items():
        tolerance = next(t for t in _TOLERANCES if objective(peer(t))[0] <= enough)
        peers[name] = peer_time(partial(peer, tolerance))
    return _fastest(f"`bounds` on {len(y):,} x {width:,}", ours, peers)


def selected(read: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Result:
    """The peer's path ends on a coarse grid, so it may keep fewer columns than were allowed."""
    import adelie
    from sklearn.linear_model import LogisticRegression

    x, y = read()

    def by_adelie() -> None:
        path = adelie.grpnet(
            np.asfortranarray(x),
            adelie.glm.binomial(y),
            exit_cond=lambda state: state.betas[-1].nnz > _KEPT,
            progress_bar=False,
        )
        LogisticRegression().fit(x[:, path.betas[-2].indices], y)

    fit = partial(torchlogit.fit, x, y, max_features=_KEPT)
    fit()
    work = f"`max_features={_KEPT}` of {len(y):,} x {x.shape[1]:,}"
    return Result(work, best_time(fit)[0], "adelie's path and a refit", peer_time(by_adelie))


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    "ordinal_diamonds": (partial(ordinal, _diamonds), 10),
    "ordinal_lectures": (partial(ordinal, _lectures), 10),
    "choice_flights": (choice, 5),
    "ratings_films": (ratings, 10),
    "groups_cells": (partial(group_lasso, _splined), 1),
    "groups_flights": (partial(group_lasso, _levelled), 1),
    "groups_genes": (partial(group_lasso, _genes), 1),
    "bounds_caravan": (partial(bounded, _caravan), 2),
    "bounds_shirts": (partial(bounded, _shirts), 2),
    "select_caravan": (partial(selected, _caravan), 2),
    "select_shirts": (partial(selected, _shirts), 2),
}
