"""`CollectiveLinkGP` as its users call it."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import copula_ppl as cp
from copula_ppl.plots import domain_similarity, link_functions

COLUMNS = ["user", "item", "domain"]


def compute_rmse(model, table):
    return np.sqrt(np.mean((model.predict(table) - table.rating) ** 2))


def compute_interval_widths(model, table):
    return np.diff(model.predict_dist(table).quantile([0.05, 0.95]), axis=0)[0]


def test_similarity_is_recovered(get_fitted_model, ratings):
    domains = list(get_fitted_model().domains_)
    np.testing.assert_allclose(
        get_fitted_model().domain_similarity_, ratings.similarity.loc[domains, domains], atol=0.13
    )
    np.testing.assert_array_equal(get_fitted_model("independent").domain_similarity_, np.eye(3))
    np.testing.assert_array_equal(get_fitted_model("merged").domain_similarity_, np.ones((3, 3)))
    dual = pd.DataFrame(get_fitted_model("dual").domain_similarity_, domains, domains)
    assert dual.books.films > 0.4
    assert dual.books.music < -0.2


def test_link_removes_the_skew_and_intervals_cover(get_fitted_model, ratings):
    books = ratings.test[ratings.test.domain == "books"]
    linked = get_fitted_model().apply_link(books.rating, "books")
    assert stats.skew(books.rating) < -1
    assert abs(stats.skew(linked)) < 0.3
    assert np.corrcoef(linked, books.linked)[0, 1] > 0.995
    assert (
        0.87 < np.mean(abs(get_fitted_model().predict_dist(ratings.test).cdf(ratings.test.rating) - 0.5) < 0.45) < 0.93
    )


def test_other_domains_predict_an_unrated_one(get_fitted_model, ratings):
    assert compute_rmse(get_fitted_model(), ratings.cold_start) < 0.9 * compute_rmse(
        get_fitted_model("independent"), ratings.cold_start
    )
    unknown_users = ratings.cold_start.assign(user=-1)
    np.testing.assert_allclose(
        get_fitted_model("independent").predict(ratings.cold_start),
        get_fitted_model("independent").predict(unknown_users),
    )


@pytest.mark.parametrize("name", ["collective", "independent", "dual", "merged"])
def test_unknown_users_and_items_are_less_certain(name, get_fitted_model, ratings):
    model = get_fitted_model(name)
    rows = ratings.test[ratings.test.domain == "films"][:50]
    assert (model.predict_dist(rows.assign(user="new")).scale > model.predict_dist(rows).scale).all()
    # On average only: a known item far from all that a user has rated can be less certain than a typical one.
    for unknown_rows in (rows.assign(user="new"), rows.assign(item="new")):
        assert compute_interval_widths(model, unknown_rows).mean() > compute_interval_widths(model, rows).mean()
    assert compute_rmse(model, ratings.test) < compute_rmse(model, ratings.test.assign(user="new"))


def test_a_new_user_is_added_without_a_refit(get_fitted_model, ratings):
    model = get_fitted_model()
    past, future = (table[table.user == 77] for table in (ratings.train, ratings.test))
    updated = model.condition(past.assign(user="twin"), past.rating)
    np.testing.assert_allclose(updated.predict(future.assign(user="twin")), model.predict(future))
    pd.testing.assert_frame_equal(updated.recommend("twin"), model.recommend(77))
    assert "twin" in updated.users_
    assert "twin" not in model.users_
    with pytest.raises(ValueError, match="kernel='dual'"):
        get_fitted_model("dual").condition(past, past.rating)


def test_recommend_ranks_unrated_items(get_fitted_model, ratings):
    model = get_fitted_model()
    unrated = ratings.test[ratings.test.user == 77]
    ranked = unrated.assign(mean=model.predict_dist(unrated).mean()).sort_values("mean", ascending=False)
    assert model.recommend(77, 1000).item.tolist() == ranked.item.tolist()
    music = ranked[ranked.domain == "music"][:3]
    recommendations = model.recommend(77, 3, domain="music")
    assert recommendations.item.tolist() == music.item.tolist()
    np.testing.assert_allclose(recommendations.rating, model.predict(music))
    assert len(model.recommend("stranger", 1000)) == 45
    assert model.condition(unrated, unrated.rating).recommend(77).empty


def test_tables_and_spellings_of_ids_agree(get_fitted_model, ratings):
    model = get_fitted_model()
    rows = ratings.test[COLUMNS][:40]
    for table in (
        rows[COLUMNS[::-1]],
        rows.to_numpy(),
        rows.to_numpy().astype(str),
        rows.to_numpy().tolist(),
        rows.astype({"user": float, "item": "category"}),
        pl.DataFrame(rows.to_dict("list")),
    ):
        np.testing.assert_array_equal(model.predict(table), model.predict(rows))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), model.predict(rows))


def test_a_refit_repeats_in_other_units_and_with_other_ids(get_fitted_model, ratings):
    def rename_ids(table):
        return table.assign(user="u" + table.user.astype(str), item=table.item.str[1:].astype(int))

    model = clone(get_fitted_model("merged")).fit(rename_ids(ratings.train), 7 + 1000 * ratings.train.rating)
    np.testing.assert_allclose(
        model.predict(rename_ids(ratings.test)), 7 + 1000 * get_fitted_model("merged").predict(ratings.test), 1e-4
    )


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda X, y: (X.drop(columns="domain"), y), r"lacks the columns \['domain'\]"),
        (lambda X, y: (X.to_numpy()[:, :2], y), "three columns"),
        (lambda X, y: (X, y.mask(y == y.iloc[2])), "'rating' of y has a missing value.*row 2"),
        (lambda X, y: (X, y * np.inf), "'rating' of y has an infinite value"),
        (lambda X, y: (X, y.astype(str)), "'rating' of y must hold numbers"),
        (lambda X, y: (X, y[1:]), "y must hold one rating for each"),
        (lambda X, y: (X, None), "y must hold one rating for each"),
        (lambda X, y: (X.assign(user=X.user.mask(X.user == 5)), y), "'user' of X has a missing value"),
        (lambda X, y: (X.assign(user=2.0**60), y), "'user' of X has the id"),
        (lambda X, y: (X.assign(item="i0"), y), "item 'i0' is in two domains"),
        (lambda X, y: (X[:0], y[:0]), "no rows"),
    ],
)
def test_invalid_tables_raise_and_leave_the_fit_unchanged(corrupt_table, message, get_fitted_model, ratings):
    model = get_fitted_model()
    expected = model.predict(ratings.cold_start)
    for method in (model.fit, model.condition):
        with pytest.raises(ValueError, match=message):
            method(*corrupt_table(ratings.train[COLUMNS], ratings.train.rating))
    np.testing.assert_array_equal(model.predict(ratings.cold_start), expected)


def test_invalid_requests_raise(get_fitted_model):
    model = get_fitted_model()
    with pytest.raises(ValueError, match="unknown domain 'games'"):
        model.predict([[1, "new", "games"]])
    with pytest.raises(ValueError, match="unknown domain 'games'"):
        model.recommend(1, domain="games")
    with pytest.raises(ValueError, match=r"'i0' is in two domains, 'books' and .* 'films'"):
        model.predict([[1, "i0", "films"]])
    with pytest.raises(ValueError, match="user must hold single ids"):
        model.recommend([1, 2])
    with pytest.raises(NotFittedError):
        cp.CollectiveLinkGP().recommend(1)


@pytest.mark.parametrize(
    "setting", [{"rank": 0}, {"kernel": "cubic"}, {"link": "log"}, {"sharing": 1}, {"implicit": 1}, {"epochs": 0.5}]
)
def test_invalid_settings_raise(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        cp.CollectiveLinkGP(**setting).fit([[1, 1, 1]], [3])


def test_plots_show_the_fitted_values(get_fitted_model):
    model = copy.copy(get_fitted_model())
    left, right = Figure().subplots(1, 2)
    model._catalogue = replace(model._catalogue, domains=("_books", r"$\films$", 7))
    assert domain_similarity(model, left) is left
    np.testing.assert_array_equal(left.images[0].get_array(), model.domain_similarity_)
    assert link_functions(model, right) is right
    for texts in (left.get_xticklabels(), left.get_yticklabels(), right.get_legend().get_texts()):
        assert [text.get_text() for text in texts] == ["_books", r"\$\films\$", "7"]
    assert all((np.diff(line.get_ydata()) > 0).all() for line in right.lines)
    with pytest.raises(ValueError, match="needs a fitted CollectiveLinkGP"):
        link_functions(cp.MultiTaskCopula())
