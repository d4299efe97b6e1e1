from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp

SIMILARITY = np.array([[1, 0.8, -0.5], [0.8, 1, -0.2], [-0.5, -0.2, 1]])
DOMAINS = np.array(["books", "films", "music"])


@pytest.fixture(scope="session")
def ratings():
    """Ratings drawn from the model. Books are skewed, and the first 30 users' films are all held out."""
    rng = np.random.default_rng(0)
    user_count = 240
    item_count = 45
    domain = np.arange(item_count) % 3
    position = rng.normal(size=(item_count, 2))
    kernel_matrix = np.exp(-((position[:, None] - position) ** 2).sum(-1) / 2)
    covariance = SIMILARITY[np.ix_(domain, domain)] * (0.5 + 0.4 * kernel_matrix) + 0.16 * np.eye(item_count)
    linked = 0.4 * rng.normal(size=item_count) + rng.multivariate_normal(
        np.zeros(item_count), covariance, user_count, method="eigh"
    )
    user, item = np.indices(linked.shape).reshape(2, -1)
    rating = np.where(domain == 0, 5 - np.exp(-linked / 2), 3 + linked).ravel()
    table = pd.DataFrame({"user": user, "item": [f"i{index}" for index in item], "domain": DOMAINS[domain[item]]})
    table = table.assign(rating=rating, linked=linked.ravel())
    cold_start_mask = (user < 30) & (domain[item] == 1)
    train_mask = (rng.random(len(table)) < 0.45) & ~cold_start_mask
    similarity = pd.DataFrame(SIMILARITY, DOMAINS, DOMAINS)
    return SimpleNamespace(
        train=table[train_mask],
        test=table[~train_mask & ~cold_start_mask],
        cold_start=table[cold_start_mask],
        similarity=similarity,
    )


@pytest.fixture(scope="session")
def get_fitted_model(ratings):
    """A function that returns the model of a named variant, which is fitted once."""
    settings = {
        "collective": {},
        "independent": {"sharing": "independent", "kernel": "linear", "link": False, "epochs": 20},
        "dual": {"kernel": "dual", "link": False, "epochs": 20},
        "merged": {"sharing": "merged", "link": False, "implicit": False, "epochs": 10},
    }
    models = {}

    def get_model(name="collective"):
        if name not in models:
            models[name] = cp.CollectiveLinkGP(rank=3, **settings[name]).fit(ratings.train, ratings.train.rating)
        return models[name]

    return get_model
