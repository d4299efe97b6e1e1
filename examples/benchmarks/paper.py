"""The experiments of Zhou & Tao (2014), and the school data, against the paper's results and naive baselines."""

import sys

import numpy as np
from _shared import print_table, protocol, record_cpu_time
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import copula_ppl as cp


def fit_ridge(X, Y):
    return make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))).fit(X, Y)


def benchmark_sarcos():
    """Reproduce Table 2. The paper trained on 400 of 48,933 rows; only the 4,449-row file is available here."""
    rows = []
    for seed in range(3):
        data = protocol.split("sarcos:400", seed)
        models = {"cp.Linear()": cp.MultiTaskCopula(cp.Linear()), "default": cp.MultiTaskCopula()}
        fits = {name: model.fit(data.X_train, data.Y_train) for name, model in models.items()}
        errors = {
            name: (((fit.predict(data.X_test) - data.Y_test) ** 2).mean() / data.Y_test.var(ddof=0)).mean()
            for name, fit in (fits | {"ridge": fit_ridge(data.X_train, data.Y_train)}).items()
        }
        rows.append({"sarcos nMSE, seed": seed} | errors | {"paper": 0.1204})
    print_table(rows)


def benchmark_stocks():
    data = protocol.split_stock_lags()
    row = {}
    with record_cpu_time(row):
        marginals = cp.Linear("asymmetric_laplace", cp.priors.Horseshoe())
        mode = cp.MultiTaskCopula(marginals).fit(data.X_train, data.Y_train).predict_dist(data.X_test).mode()
    previous_prices = data.X_test[[f"{name}_lag1" for name in data.Y_test]].to_numpy()
    model_error, naive_error = (
        np.abs(prediction / data.Y_test.to_numpy() - 1).mean() for prediction in (mode, previous_prices)
    )
    print_table([{"stocks relative error": model_error, "paper": 0.1625, "last week's price": naive_error} | row])


def benchmark_school():
    rows = []
    for train_fraction in (0.75, 0.2):
        train, test = protocol.split_rows("school", train_share=train_fraction)
        features = train.columns.drop(["school", "score"])
        row = {"school MSE / variance, share": train_fraction}
        with record_cpu_time(row):
            model = cp.MultiTaskCopula(cp.Linear(family="normal", shared_units=True))
            model.fit(train[features], train.pivot(columns="school", values="score"))
            test = test[test.school.isin(model.task_names_)]
            model_prediction = model.predict(test[features])[
                np.arange(len(test)), test.school.map(model.task_names_.index)
            ]
        predictions = {
            "ours": model_prediction,
            "pooled ridge": fit_ridge(train[features], train.score).predict(test[features]),
        }
        rows.append(
            row
            | {
                name: ((prediction - test.score) ** 2).mean() / test.score.var()
                for name, prediction in predictions.items()
            }
        )
    print_table(rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("sarcos", "stocks", "school"):
        {"sarcos": benchmark_sarcos, "stocks": benchmark_stocks, "school": benchmark_school}[name]()
