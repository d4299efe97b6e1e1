"""The regression of speed_inference.py in PyMC, sampled by nutpie. It prints its measurements as JSON."""

import json
import sys
import time

import arviz as az
import numpy as np
import nutpie
import pymc as pm


def create_model(X, Y, is_centered):
    feature_count, task_count = shape = X.shape[1], Y.shape[1]
    with pm.Model() as model:
        weight_mean = pm.Normal("shared", 0, 1, shape=(feature_count, 1))
        weight_scale = pm.HalfNormal("spread", 0.5, shape=(feature_count, 1))
        if is_centered:
            w = pm.Normal("w", weight_mean, weight_scale, shape=shape)
        else:
            w = pm.Deterministic("w", weight_mean + weight_scale * pm.Normal("offset", shape=shape))
        bias = pm.Normal("bias", 0, 1, shape=task_count)
        scale = pm.HalfNormal("scale", 1, shape=task_count)
        df = pm.Gamma("df", 2, 0.1, shape=task_count)
        pm.StudentT("Y", nu=df, mu=pm.math.dot(X, w) + bias, sigma=scale, observed=Y)
    return model


def main():
    data = np.load(sys.argv[1])
    start_time = time.process_time()
    result = nutpie.sample(
        nutpie.compile_pymc_model(create_model(data["X"], data["Y"], data["is_centered"])),
        draws=int(data["num_samples"]),
        tune=int(data["num_warmup"]),
        chains=int(data["num_chains"]),
        seed=int(data["seed"]),
        progress_bar=False,
    )
    seconds = time.process_time() - start_time
    ess = min(float(values.min()) for values in az.ess(result).data_vars.values())
    r_hat = max(float(values.max()) for values in az.rhat(result).data_vars.values())
    print(json.dumps({"cpu_s": seconds, "ess": ess, "r_hat": r_hat}))


if __name__ == "__main__":
    main()
