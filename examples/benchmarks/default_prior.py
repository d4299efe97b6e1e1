"""The default prior, `SharedFactor`, against `Hierarchical`: intervals of one effect, and errors of many weights.

Usage: python examples/benchmarks/default_prior.py [intervals] [errors]
"""

import sys

import numpy as np

import copula_ppl as cp

PRIORS = (cp.priors.SharedFactor(), cp.priors.Hierarchical())
TRIAL_COUNT = 40
SEED_COUNT = 3


def fit_linear(prior, X, Y):
    marginals = cp.Linear("normal", prior, "constant")
    return cp.MultiTaskCopula(marginals, dependence=cp.Independent(), inference=cp.SVI(400), random_state=0).fit(X, Y)


def benchmark_intervals():
    """Estimate an effect of 0.4 noise standard deviations from 150 rows, beside five outputs with `other_effect`."""
    arm = np.arange(150) % 2.0
    for other_effect in (0.0, 2.0):
        errors, stds, covered = [], [], []
        for seed in range(TRIAL_COUNT):
            # Antithetic pairs of trials cancel the Monte Carlo error of the bias.
            noise = (-1) ** seed * np.random.default_rng(seed // 2).normal(size=(150, 6))
            model = fit_linear(PRIORS[0], arm[:, None], np.outer(arm, [other_effect] * 5 + [0.4]) + noise)
            deviations = model.to_arviz().posterior["coef"].values[..., -1].ravel() - 0.4
            errors.append(deviations.mean())
            stds.append(deviations.std())
            covered.append(0.025 < np.mean(deviations > 0) < 0.975)
        bias = np.mean(errors) / np.mean(stds)
        print(f"beside {other_effect}: {sum(covered)} of {TRIAL_COUNT} cover, bias {bias:.2f} sd", flush=True)


def simulate_weights(structure, feature_count, task_count, rng):
    factor = rng.normal(size=(feature_count, 1)) / feature_count**0.5
    deviations = rng.normal(size=(feature_count, task_count)) / feature_count**0.5
    return {
        "equal": factor + 0.15 * deviations,
        "signed": factor * rng.choice([-1, 1], task_count) + 0.15 * deviations,
        "scaled": factor * rng.uniform(0, 2, task_count) + 0.15 * deviations,
        "unrelated": deviations,
    }[structure]


def benchmark_errors():
    """Print the mean squared error of the predicted means on new rows, from 40 rows with noise of unit variance."""
    for feature_count, task_count in ((12, 10), (3, 6)):
        for structure in ("equal", "signed", "scaled", "unrelated"):
            errors = np.zeros((SEED_COUNT, len(PRIORS)))
            for seed in range(SEED_COUNT):
                rng = np.random.default_rng(seed)
                W = simulate_weights(structure, feature_count, task_count, rng)
                X, X_new = np.split(rng.normal(size=(240, feature_count)), [40])
                Y = X @ W + rng.normal(size=(40, task_count))
                errors[seed] = [np.mean((fit_linear(prior, X, Y).predict(X_new) - X_new @ W) ** 2) for prior in PRIORS]
            print(f"{feature_count} features, {task_count} tasks, {structure}: {errors.mean(0).round(3)}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("intervals", "errors"):
        {"intervals": benchmark_intervals, "errors": benchmark_errors}[name]()
