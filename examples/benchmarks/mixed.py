"""Mixed outputs: the default model against separate statsmodels regressions, and the effect of conditioning.

Each output's peer is the family with the best AIC, among those that support its values. An output that the default
model fits as discrete has only discrete peers, and one that it fits with a density has only continuous peers.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from _shared import print_table, protocol, record_cpu_time
from scipy import stats
from sklearn.datasets import load_diabetes
from statsmodels.miscmodels.ordinal_model import OrderedModel

import copula_ppl as cp

CONTINUOUS_FAMILIES = ("johnson_su", "student_t", "bounded")


def list_peer_models(y, is_discrete):
    """Return the (name, statsmodels class) of each candidate for `y`. The class is None where `fit_peer` builds it."""
    if not is_discrete:
        return [("normal", None)] + ([("lognormal", None), ("gamma", None)] if y.min() > 0 else [])
    if set(y) <= {0, 1}:
        return [("logit", sm.Logit)]
    count_models = [sm.Poisson, sm.NegativeBinomial, sm.ZeroInflatedPoisson, sm.ZeroInflatedNegativeBinomialP]
    ordinal_models = [("ordinal", None)] if len(set(y)) <= 12 else []
    return [(model.__name__, model) for model in count_models] + ordinal_models


def fit_peer(name, model, y, X, y_new, X_new):
    """Return the AIC, and the log density of each row of `y_new`."""
    if name == "ordinal":
        fit = OrderedModel(y, X[:, 1:], distr="logit").fit(method="bfgs", disp=0, maxiter=200)
        probabilities = fit.model.predict(fit.params, X_new[:, 1:]) * (y_new[:, None] == np.unique(y))
        return fit.aic, np.log(probabilities.sum(1))
    if name == "gamma":
        fit = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit()
        return fit.aic, stats.gamma(1 / fit.scale, scale=fit.predict(X_new) * fit.scale).logpdf(y_new)
    if model is None:
        link = np.log if name == "lognormal" else np.asarray
        fit = sm.OLS(link(y), X).fit()
        log_density = stats.norm(fit.predict(X_new), fit.scale**0.5).logpdf(link(y_new))
        return (
            (fit.aic + 2 * np.log(y).sum(), log_density - np.log(y_new))
            if name == "lognormal"
            else (fit.aic, log_density)
        )
    fit = model(y, X).fit(method="bfgs", disp=0, maxiter=300)
    return fit.aic, model(y_new, X_new).loglikeobs(fit.params)


def score_separate_regressions(data, families):
    design = pd.get_dummies(pd.concat([data.X_train, data.X_test]), drop_first=True).astype(float)
    design = sm.add_constant(((design - design.mean()) / design.std()).to_numpy())
    X = design[: len(data.X_train)]
    X_new = design[len(data.X_train) :]
    log_density = np.zeros(len(X_new))
    for task in data.Y_train:
        y = data.Y_train[task].to_numpy(float)
        y_new = data.Y_test[task].to_numpy(float)
        observed_mask = ~np.isnan(y)
        new_observed_mask = ~np.isnan(y_new)
        fits = []
        for name, model in list_peer_models(y[observed_mask], families[task].name not in CONTINUOUS_FAMILIES):
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                try:
                    fits.append(
                        fit_peer(
                            name,
                            model,
                            y[observed_mask],
                            X[observed_mask],
                            y_new[new_observed_mask],
                            X_new[new_observed_mask],
                        )
                    )
                except np.linalg.LinAlgError, ValueError:
                    continue
        finite_fits = (fit for fit in fits if np.isfinite(fit[0] + fit[1].sum()))
        log_density[new_observed_mask] += min(finite_fits, key=lambda fit: fit[0])[1]
    return log_density


def compare_with_statsmodels(case):
    data = protocol.split(case)
    row = {"case": case}
    with record_cpu_time(row, "fit_cpu_s"):
        model = cp.MultiTaskCopula().fit(data.X_train, data.Y_train)
    model_log_density = model.predict_dist(data.X_test).log_prob(data.Y_test)
    peer_log_density = score_separate_regressions(data, model.families_)
    print(case, {task: family.name for task, family in model.families_.items()}, flush=True)
    return row | {
        "ours": model_log_density.mean(),
        "statsmodels": peer_log_density.mean(),
        "lead": (model_log_density - peer_log_density).mean(),
    }


def time_continuous_fit(case):
    """Return the time to fit continuous outputs of the same shape as those of `case`."""
    data = protocol.split(case)
    row = {"case": f"{case}, with noise added"}
    Y_noisy = data.Y_train + np.random.default_rng(0).normal(size=data.Y_train.shape) * data.Y_train.std().to_numpy()
    with record_cpu_time(row, "fit_cpu_s"):
        cp.MultiTaskCopula().fit(data.X_train, Y_noisy)
    return row


def benchmark_conditioning():
    data = load_diabetes(as_frame=True, scaled=False).data
    X = data[["age", "sex", "bmi", "bp"]]
    Y = data[["s1", "s2", "s3", "s4", "s5", "s6"]]
    joint = cp.MultiTaskCopula().fit(X[:330], Y[:330]).predict_dist(X[330:])
    conditional = joint.condition(Y[330:][["s1", "s3"]])
    distributions = {"alone": joint, "given": conditional}
    errors = {
        name: ((distribution.mean() - Y[330:]) ** 2).mean() ** 0.5 for name, distribution in distributions.items()
    }
    print("RMSE on the diabetes data, alone and given s1 and s3:", pd.DataFrame(errors).round(2), sep="\n")


if __name__ == "__main__":
    print_table([compare_with_statsmodels(case) for case in sys.argv[1:] or ("nhanes", "spider", "wq", "airquality")])
    if not sys.argv[1:]:
        print_table([time_continuous_fit("nhanes")])
        benchmark_conditioning()
