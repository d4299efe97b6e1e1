"""Collective link prediction on film ratings in four genres.

    python examples/benchmarks/ratings.py [targets] [variants] [sparseness] [hidden]

`targets` also runs the peers from scikit-surprise, if it is installed.
"""

import sys

import numpy as np
import pandas as pd
from _shared import print_table, protocol, record_cpu_time
from scipy import sparse

import copula_ppl as cp

RATING_STEP = 0.5
MIN_RATING = 0.5
MAX_RATING = 5.0
SHARING_MODES = {"I-GP": "independent", "M-GP": "merged", "CLP-GP": "collective"}


def compute_errors(y, mean, median):
    return {"rmse": np.sqrt(np.mean((mean - y) ** 2)), "mae": np.abs(median - y).mean()}


def compute_scores(model, test):
    y = test.rating.to_numpy()
    predictive = model.predict_dist(test)
    lower, median, upper = predictive.quantile([0.05, 0.5, 0.95])
    lower_cdf = np.where(y > MIN_RATING, predictive.cdf(y - RATING_STEP / 2), 0)
    upper_cdf = np.where(y < MAX_RATING, predictive.cdf(y + RATING_STEP / 2), 1)
    return compute_errors(y, model.predict(test), median) | {
        "cover": np.mean((lower <= y) & (y <= upper)),
        "cover_rounded": np.mean((lower - RATING_STEP / 2 <= y) & (y <= upper + RATING_STEP / 2)),
        "log_mass": np.log(upper_cdf - lower_cdf).mean(),
    }


def evaluate_link_model(train, test, **settings):
    timing = {}
    with record_cpu_time(timing):
        result = compute_scores(cp.CollectiveLinkGP(**settings).fit(train, train.rating), test)
    print(f"{len(train)} ratings, {settings}: RMSE {result['rmse']:.4f}, MAE {result['mae']:.4f}", file=sys.stderr)
    return result | timing


def evaluate_factorization(train, test, penalty, rank=8, sweep_count=15):
    """Return the errors of collective matrix factorization by alternating ridge regressions.

    The domains share the user factors.
    """
    all_ratings = pd.concat([train, test])
    codes = [pd.factorize(all_ratings[name])[0] for name in ("user", "item")]
    train_codes = [side_codes[: len(train)] for side_codes in codes]
    test_codes = [side_codes[len(train) :] for side_codes in codes]
    means = train.groupby("domain").rating.mean()
    y = (train.rating - train.domain.map(means)).to_numpy()
    rng = np.random.default_rng(0)
    factors = [
        0.1 * rng.standard_normal((side_codes.max() + 1, 1 + rank)) for side_codes in codes
    ]  # A bias comes first.
    for side in [0, 1] * sweep_count:
        fixed_factors = factors[1 - side][train_codes[1 - side]]
        target = y - fixed_factors[:, 0]
        design = np.column_stack([np.ones(len(y)), fixed_factors[:, 1:]])
        indicators = sparse.csr_array(
            (np.ones(len(y)), (train_codes[side], np.arange(len(y)))), (len(factors[side]), len(y))
        )
        gram = (indicators @ (design[:, :, None] * design[:, None]).reshape(len(y), -1)).reshape(-1, 1 + rank, 1 + rank)
        gram += np.diag([4.0, *[penalty] * rank])
        factors[side] = np.linalg.solve(gram, (indicators @ (design * target[:, None]))[..., None])[..., 0]
    user = factors[0][test_codes[0]]
    item = factors[1][test_codes[1]]
    mean = test.domain.map(means).to_numpy() + user[:, 0] + item[:, 0] + (user * item)[:, 1:].sum(1)
    return compute_errors(test.rating.to_numpy(), *[mean.clip(MIN_RATING, MAX_RATING)] * 2)


def evaluate_cmf(train, test):
    """Return the errors of CMF with the penalty that is best on a validation subset of `train`."""
    timing = {}
    train_mask = np.random.default_rng(1).random(len(train)) < 0.85
    with record_cpu_time(timing):
        penalty = min(
            (6, 9, 12, 16, 24),
            key=lambda candidate: evaluate_factorization(train[train_mask], train[~train_mask], candidate)["rmse"],
        )
        result = evaluate_factorization(train, test, penalty)
    return result | timing


def evaluate_peers(train, test):
    try:
        import surprise
    except ImportError:
        print("scikit-surprise is not installed, so the peers are skipped.")
        return
    similarity_options = {"name": "pearson_baseline", "user_based": False}
    for name, model in {
        "Surprise biases": surprise.BaselineOnly(verbose=False),
        "Surprise SVD, defaults": surprise.SVD(random_state=0),
        "Surprise SVD, 100 epochs, penalty 0.1": surprise.SVD(n_epochs=100, reg_all=0.1, random_state=0),
        "Surprise item neighbours": surprise.KNNBaseline(sim_options=similarity_options, verbose=False),
        "Surprise SVD++, defaults": surprise.SVDpp(random_state=0, cache_ratings=True),
    }.items():
        timing = {}
        reader = surprise.Reader(rating_scale=(MIN_RATING, MAX_RATING))
        with record_cpu_time(timing):
            model.fit(surprise.Dataset.load_from_df(train[["user", "item", "rating"]], reader).build_full_trainset())
            mean = np.array([model.predict(*pair).est for pair in zip(test.user, test.item, strict=True)])
        yield {"model": name} | compute_errors(test.rating.to_numpy(), mean, mean) | timing


def benchmark_targets(train, test):
    print_table(
        [
            {"model": "CollectiveLinkGP()"} | evaluate_link_model(train, test),
            *evaluate_peers(train, test),
        ]
    )


def benchmark_variants(train, test):
    """Print the table of the slides, and then the default with one setting changed."""
    rows = [{"model": "CMF"} | evaluate_cmf(train, test)]
    for name, sharing in SHARING_MODES.items():
        rows += [
            {"model": name, "link": link} | evaluate_link_model(train, test, sharing=sharing, link=link)
            for link in (False, True)
        ]
    print_table(rows)
    changes = {"implicit": False}, {"kernel": "linear"}, {"kernel": "dual"}
    print_table([{"change": change} | evaluate_link_model(train, test, **change) for change in changes])


def benchmark_sparseness(train, test):
    """Print the scores of `test` from subsets of `train`. The section `variants` has those from all of `train`."""
    rows = []
    draws = np.random.default_rng(2).random(len(train))
    for train_fraction in (0.1, 0.25, 0.5):
        subset = train[draws < train_fraction]
        rows.append({"share": train_fraction, "model": "CMF"} | evaluate_cmf(subset, test))
        rows += [
            {"share": train_fraction, "model": name} | evaluate_link_model(subset, test, sharing=sharing)
            for name, sharing in SHARING_MODES.items()
        ]
    print_table(rows)


def benchmark_hidden_domains(train, test):
    """Remove all ratings in one domain for 40% of the users, and print the scores of the removed ratings."""
    all_ratings = pd.concat([train, test])
    users = np.unique(all_ratings.user)
    domains = np.unique(all_ratings.domain)
    hidden_domains = dict(
        zip(np.random.default_rng(3).permutation(users), np.resize(domains, len(users) * 2 // 5), strict=False)
    )
    train = train[train.user.map(hidden_domains) != train.domain]
    test = all_ratings[all_ratings.user.map(hidden_domains) == all_ratings.domain]
    rows = [{"model": "CMF"} | evaluate_cmf(train, test)]
    squared_errors = {}
    for name, sharing in SHARING_MODES.items():
        model = cp.CollectiveLinkGP(sharing=sharing).fit(train, train.rating)
        rows.append({"model": name} | compute_scores(model, test))
        squared_errors[name] = (test.rating - model.predict(test)) ** 2
    print_table(rows)
    improvement = (squared_errors["I-GP"] - squared_errors["CLP-GP"]).groupby(test.user).mean()
    print(f"{len(test)} ratings by {len(improvement)} users. A user's squared error under I-GP less that under CLP-GP:")
    print(f"{improvement.mean():.3f} on average, with a standard error of {improvement.sem():.3f}.")
    print(pd.DataFrame(model.domain_similarity_, model.domains_, model.domains_).round(2))


if __name__ == "__main__":
    sections = {
        "targets": benchmark_targets,
        "variants": benchmark_variants,
        "sparseness": benchmark_sparseness,
        "hidden": benchmark_hidden_domains,
    }
    for name in sys.argv[1:] or sections:
        print(f"\n{name}")
        sections[name](*protocol.split_rows("ratings"))
