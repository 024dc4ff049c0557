"""Bradley-Terry ratings, against statsmodels' binomial model of the same games."""

import io

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from pytest import approx

import torchlogit
from torchlogit import DataError, InferenceWarning

ITEMS, GAMES = 6, 400
RANDOM = np.random.default_rng(0)
FIRST = RANDOM.integers(ITEMS, size=GAMES)
SECOND = (FIRST + RANDOM.integers(1, ITEMS, GAMES)) % ITEMS
LENGTH = RANDOM.normal(size=GAMES)
OUTCOME = np.digitize((FIRST - SECOND) / 3 + LENGTH + RANDOM.logistic(size=GAMES), [-0.6, 0]) / 2
NAMES = np.array(list("abcdef"))
PLAYED = NAMES[FIRST], NAMES[SECOND], OUTCOME


def reference(*more, **options):
    """The ratings and their errors, by a coding whose coefficients sum to zero."""
    centring = np.r_[np.eye(ITEMS - 1), -np.ones((1, ITEMS - 1))]
    x = np.column_stack([centring[FIRST] - centring[SECOND], *more])
    found = sm.GLM(OUTCOME, x, sm.families.Binomial()).fit(tol=1e-12, **options)
    own = slice(ITEMS - 1)
    errors = np.sqrt(np.diag(centring @ found.cov_params()[own, own] @ centring.T))
    return centring @ found.params[own], errors, found


def test_ratings_and_intervals_agree_with_statsmodels():
    table = torchlogit.ratings(*PLAYED)
    assert table.columns == ["item", "rating", "low", "high", "games"]
    assert table["rating"].is_sorted(descending=True)
    table, (values, errors, _) = table.sort("item"), reference()
    assert table["rating"].to_numpy() == approx(values)
    assert table["high"].to_numpy() == approx(values + 1.959964 * errors)
    assert table["games"].to_list() == np.bincount([*FIRST, *SECOND]).tolist()


def test_covariates_and_an_advantage_are_fitted_with_them():
    x = pl.DataFrame({"length": LENGTH})
    table, effects = torchlogit.ratings(*PLAYED, x, intercept=True, effects=True)
    values, errors, found = reference(LENGTH, np.ones(GAMES))
    assert table.sort("item")["low"].to_numpy() == approx(values - 1.959964 * errors)
    assert effects["term"].to_list() == ["length", "first"]
    assert effects["low", "high"].to_numpy() == approx(found.conf_int()[-2:])


def test_clusters_widen_the_intervals_as_a_sandwich_does():
    judges = np.arange(GAMES) % 25
    table = torchlogit.ratings(*PLAYED, cluster=judges, intercept=True).sort("item")
    values, errors, _ = reference(np.ones(GAMES), cov_type="cluster", cov_kwds={"groups": judges})
    assert table["high"].to_numpy() == approx(values + 2.063899 * errors)  # Student's t for 24


def test_a_weight_is_that_many_games_and_sides_and_spellings_do_not_matter():
    counts = 1 + np.arange(GAMES) % 3
    expected = torchlogit.ratings(*(each.repeat(counts) for each in PLAYED))
    found = torchlogit.ratings(
        NAMES[SECOND], np.char.upper(NAMES[FIRST]), 1 - OUTCOME, sample_weight=counts, survey=False
    )
    assert found["item"].equals(expected["item"])
    assert found.drop("item").to_numpy() == approx(expected.drop("item").to_numpy())


def test_items_that_never_meet_the_rest_are_named():
    games = [np.append(each, more) for each, more in zip(PLAYED, ("y", "z", 0.5), strict=True)]
    with pytest.raises(DataError, match='"y", "z" never met the rest'):
        torchlogit.ratings(*games)
    with pytest.warns(InferenceWarning, match='"y", "z" never met the rest'):
        assert len(torchlogit.ratings(*games, weight_decay=0.01)) == ITEMS + 2


def test_an_unbeaten_item_is_named_and_shrunk_by_a_standard_normal_prior():
    with pytest.warns(InferenceWarning, match="never won or never lost"):
        table = torchlogit.ratings(["a"] * 3, ["b"] * 3, [1] * 3)
    rating, chance = table["rating"][0], 1 / (1 + np.exp(-2 * table["rating"][0]))
    assert rating == approx(3 * (1 - chance))
    assert table["high"][0] == approx(rating + 1.959964 / np.sqrt(2 + 12 * chance * (1 - chance)))
    with pytest.raises(DataError, match="a penalty is needed"):
        torchlogit.ratings(["a"] * 3, ["b"] * 3, [1] * 3, weight_decay=0)


@pytest.mark.filterwarnings("ignore::torchlogit.InferenceWarning")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", None], ["b", "a"], [1, 0]), "row 1.*first is missing"),
        ((["a", "b"], ["b", "a"], [1, 2]), "holds 1, 2, but an outcome must be"),
        ((["a", "b"], ["b"], [1, 0]), "has 1 value"),
        ((*PLAYED, np.where(FIRST == 3, np.nan, LENGTH)), '"x0" is missing'),
        ((*PLAYED, {"rank": FIRST - SECOND}), '"rank" follows from who played'),
    ],
)
def test_bad_games_are_refused_with_their_cause(arguments, message):
    with pytest.raises(DataError, match=message):
        torchlogit.ratings(*arguments)


def test_the_command_reads_a_file(cli):
    pl.DataFrame([*PLAYED, LENGTH], ["a", "b", "won", "length"]).write_csv(
        "games.csv", separator=";"
    )
    flags = ["--first", "a", "--second", "B", "--outcome", "won", "--covariate", "length", "--csv"]
    table = pl.read_csv(io.StringIO(cli("ratings", "games.csv", *flags)[1])).sort("item")
    assert table["rating"].to_numpy() == approx(reference(LENGTH)[0])


@pytest.mark.parametrize(
    ("games", "message"),
    [
        ((["z"] * GAMES, *PLAYED[1:]), '"first" follows from who played'),
        ((*PLAYED[:2], np.ones(GAMES)), "same side won every game"),
    ],
)
def test_an_advantage_that_cannot_be_estimated_is_refused(games, message):
    with pytest.raises(DataError, match=message):
        torchlogit.ratings(*games, intercept=True)


def test_games_against_oneself_are_left_out():
    games = [np.append(each, more) for each, more in zip(PLAYED, ("z", "z", 1), strict=True)]
    with pytest.warns(torchlogit.DataWarning, match="1 game of an item against itself"):
        assert torchlogit.ratings(*games).equals(torchlogit.ratings(*PLAYED))


@pytest.mark.parametrize("option", ["profile", "posterior"])
def test_an_option_for_other_intervals_is_refused_and_not_ignored(option):
    with pytest.raises(torchlogit.ConfigError, match=f"does not take {option}"):
        torchlogit.ratings(["a", "b"], ["b", "a"], [1, 1], **{option: True})
