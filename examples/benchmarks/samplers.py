"""Our NUTS kernel against BlackJAX's, and our SVI against NumPyro's.

    python examples/benchmarks/samplers.py [nuts] [svi]

`nuts` needs `pip install blackjax`. Both kernels get the coordinates and the step size of our warm-up and an identity
mass matrix, so only the kernels differ. Times are CPU seconds. Run it with COPULA_PPL_CACHE_SIZE_MIB=0.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.tree_util import Partial
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from tqdm import tqdm

import copula_ppl as cp
from copula_ppl.inference import PosteriorDensity, create_initial_guide
from copula_ppl.inference._nuts import ChainRunner
from copula_ppl.inference._nuts_kernel import ITERATIONS_PER_CALL, ChainState, IterationInputs, run_iterations
from copula_ppl.inference._svi import maximize_elbo

CHAIN_COUNT = 4
DRAW_COUNT = 2500
MAX_TREE_DEPTH = 10
ADAM_LEARNING_RATES = (0.1, 0.01)
ADAM_STEP_COUNTS = (2_000, 20_000)
ELBO_DRAW_COUNT = 4000


def sample_eight_schools(data, weight):
    present_mask, (effects, errors) = data
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    school_means = numpyro.sample("school_means", dist.Normal(mean, scale).expand([8]))
    numpyro.factor("y", weight * (present_mask * dist.Normal(school_means, errors).log_prob(effects)).sum())


def sample_regression(data, weight):
    """Sample a non-centered hierarchical Student-t regression."""
    present_mask, (X, Y) = data
    feature_count = X.shape[1]
    task_count = Y.shape[1]
    mean = numpyro.sample("mean", dist.Normal().expand([feature_count, 1]))
    scale = numpyro.sample("scale", dist.HalfNormal(0.5).expand([feature_count, 1]))
    noise = numpyro.sample("noise", dist.Normal().expand([feature_count, task_count]))
    noise_scale = numpyro.sample("noise_scale", dist.HalfNormal().expand([task_count]))
    log_likelihood = dist.StudentT(4.0, X @ (mean + scale * noise), noise_scale).log_prob(Y)
    numpyro.factor("y", weight * (present_mask[:, None] * log_likelihood).sum())


def create_densities():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5)) + rng.normal(size=(200, 1))
    Y = X @ (rng.normal(0, 0.3, (5, 1)) + rng.normal(0, 0.2, (5, 4))) + 0.5 * rng.standard_t(4, (200, 4))
    schools = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return {
        "eight schools": PosteriorDensity.from_rows(Partial(sample_eight_schools), schools, 1, use_minibatches=False),
        "regression": PosteriorDensity.from_rows(Partial(sample_regression), (X, Y), 4, use_minibatches=False),
    }


def measure_cpu_time(function, *arguments):
    """Return the result of `function` and its CPU seconds."""
    start_time = time.process_time()
    result = jax.block_until_ready(function(*arguments))
    return result, time.process_time() - start_time


def compile_our_kernel(compute_potential, step_size, example_state):
    """Return a function of a state and a seed that returns a chain's positions and leapfrog step counts."""

    def sample_inputs(rng):
        momenta = rng.standard_normal((ITERATIONS_PER_CALL, len(example_state.position)))
        seeds = rng.integers(2**64, size=ITERATIONS_PER_CALL, dtype=np.uint64)
        return IterationInputs(ITERATIONS_PER_CALL, momenta, seeds, np.zeros(ITERATIONS_PER_CALL), 0.85)

    kernel = jax.jit(partial(run_iterations, jax.value_and_grad(compute_potential), max_depth=MAX_TREE_DEPTH))
    kernel = kernel.lower(example_state, np.log(step_size), sample_inputs(np.random.default_rng(0))).compile()

    def run_chain(state, seed):
        rng = np.random.default_rng(seed)
        chunks = []
        for _ in range(DRAW_COUNT // ITERATIONS_PER_CALL):
            state, _, positions, statistics = kernel(state, np.log(step_size), sample_inputs(rng))
            chunks.append((np.asarray(positions), np.asarray(statistics)[:, 2]))
        return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]

    return run_chain


def compile_blackjax_kernel(compute_potential, step_size, example_state):
    """Return the same function as `compile_our_kernel`, as one compiled scan over BlackJAX's kernel."""
    from blackjax import nuts
    from blackjax.mcmc.hmc import HMCState

    inverse_mass = jnp.ones(len(example_state.position))
    sampler = nuts(lambda x: -compute_potential(x), step_size, inverse_mass, max_num_doublings=MAX_TREE_DEPTH)

    def run_iteration(state, key):
        state, info = sampler.step(key, state)
        return state, (state.position, info.num_integration_steps)

    def run_chain(state, seed):
        keys = jax.random.split(jax.random.key(seed), DRAW_COUNT)
        return jax.lax.scan(run_iteration, HMCState(state.position, -state.potential, -state.gradient), keys)[1]

    return jax.jit(run_chain).lower(example_state, 0).compile()


def compare_nuts_kernels(density):
    import blackjax  # noqa: F401  (The import is not part of the compilation time.)

    rng = np.random.default_rng(0)
    initial_guide = create_initial_guide(density.sites, density.compute_prior_center(), 0.1)
    guide = maximize_elbo(density, initial_guide, rng, 30, 1e-2).guide
    chains = ChainRunner(cp.NUTS(num_chains=CHAIN_COUNT), density, guide, rng, tqdm(disable=True))
    chains.run_warmup()
    step_size = np.exp(chains.log_step_sizes[0])
    states = [ChainState(*map(np.asarray, state)) for state in chains.states]

    def compute_potential(position):
        points, log_determinants = jax.device_put(chains.reparameterization).to_points(position[None])
        return density.compute_potential(points[0]) - log_determinants[0]

    for name, compile_kernel in (("ours", compile_our_kernel), ("BlackJAX", compile_blackjax_kernel)):
        jax.clear_caches()
        run_chain, compile_seconds = measure_cpu_time(compile_kernel, compute_potential, step_size, states[0])
        results, sample_seconds = measure_cpu_time(list, map(run_chain, states, range(CHAIN_COUNT), strict=True))
        positions, step_counts = map(np.array, zip(*results, strict=True))
        points = np.array([chains.reparameterization.to_points(chain)[0] for chain in positions])
        min_ess = effective_sample_size(points).min()
        min_variance_ess = effective_sample_size((points - points.mean((0, 1))) ** 2).min()
        yield {
            "kernel": name,
            "compile_s": compile_seconds,
            "sample_s": sample_seconds,
            "steps_per_draw": step_counts.mean(),
            "min_ess": min_ess,
            "min_variance_ess": min_variance_ess,
            "s_per_1000_ess": 1000 * sample_seconds / min_ess,
        }


def compare_svi_methods(density):
    """Yield each fit's CPU seconds with compilation, and its ELBO on the same noise."""
    noise = np.random.default_rng(1).standard_normal((ELBO_DRAW_COUNT, density.size))

    def estimate_elbo(points, entropy):
        return entropy - density.evaluate_points(points)[0].mean()

    def fit_our_guide():
        initial_guide = create_initial_guide(density.sites, density.compute_prior_center(), 0.1)
        return cp.SVI().infer_posterior(density, initial_guide, np.random.default_rng(0)).guide

    def fit_numpyro_guide(learning_rate, step_count):
        model = density.bind_model()
        guide = AutoMultivariateNormal(model)
        optimizer = numpyro.optim.Adam(lambda step: learning_rate * jnp.minimum(1, 2 * (1 - step / step_count)))
        svi = SVI(model, guide, optimizer, Trace_ELBO())
        return guide, svi.run(jax.random.key(0), step_count, progress_bar=False).params

    jax.clear_caches()
    guide, seconds = measure_cpu_time(fit_our_guide)
    elbo = estimate_elbo(guide.mean + guide.scale_noise(noise), guide.compute_entropy())
    yield {"method": "ours", "cpu_s": seconds, "elbo": elbo}

    for learning_rate, step_count in zip(ADAM_LEARNING_RATES, ADAM_STEP_COUNTS, strict=True):
        jax.clear_caches()
        (guide, parameters), seconds = measure_cpu_time(fit_numpyro_guide, learning_rate, step_count)
        posterior = guide.get_posterior(parameters)
        points = np.asarray(posterior.loc + noise @ posterior.scale_tril.T)
        site_values = jax.vmap(guide._unpack_latent)(points)
        points = np.hstack([site_values[site.name].reshape(len(points), -1) for site in density.sites])
        elbo = estimate_elbo(points, float(posterior.entropy()))
        yield {"method": f"NumPyro, {step_count} steps at {learning_rate}", "cpu_s": seconds, "elbo": elbo}


def main():
    numpyro.enable_x64()
    comparisons = {"nuts": compare_nuts_kernels, "svi": compare_svi_methods}
    densities = create_densities()
    for name in sys.argv[1:] or comparisons:
        rows = [{"model": model} | row for model, density in densities.items() for row in comparisons[name](density)]
        print(pd.DataFrame(rows).round(3).to_string(index=False), flush=True)


if __name__ == "__main__":
    main()
