"""`jit` gives the results of `jax.jit`, reuses programs between processes, and never gives a stale one."""

import gc
import importlib.util
import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import copula_ppl as cp
from copula_ppl._runtime import executor
from copula_ppl._runtime.programs import _code_state, _jit, jit
from copula_ppl._runtime.programs._encoding import Decoder, Encoder, UnencodableError
from copula_ppl._runtime.programs._memory_cache import MemoryCache
from copula_ppl._runtime.scope import enter_runtime_scope, run_in_runtime_scope
from copula_ppl.distributions import RULES
from copula_ppl.distributions._log_space import score_from_tails

MODULE_SOURCE = """
from dataclasses import dataclass
import jax
import jax.numpy as jnp
import numpy as np
from copula_ppl._runtime import executor
from copula_ppl._runtime.programs import jit

traces = []

@jax.tree_util.register_static
@dataclass(frozen=True)
class Description:
    names: tuple[str, ...]
    size: int

@jit(static_argnames="option")
def describe(columns, option=None, unused=0.0):
    traces.append(option)
    names = tuple(f"{name}_doubled" for name in columns)
    return {name: 2 * value for name, value in zip(names, columns.values())}, Description(names, len(names)), None

@jit
def apply_function(function, x):
    traces.append(function)
    return function(x)

@jit
def add_constant(x):
    traces.append(None)
    return x + executor.MAX_CHUNK_ROWS

increment, decrement = (lambda x: x + 1), (lambda x: x - 1)

@jit
def use_many_primitives(x, indices, seed):
    traces.append(None)
    state, stacked = jax.lax.scan(lambda state, value: (state * x[1] + value, {"value": value}), 0.0, x)
    key = jax.random.fold_in(jax.random.wrap_key_data(seed), 1)
    jax.pure_callback(print, jax.ShapeDtypeStruct((), float))  # Unused, and so not stored.
    return {
        "loops": (state, stacked, jax.lax.while_loop(lambda total: total < 5, lambda total: total + x[2], 0.5)),
        "branches": jax.lax.cond(x[0] > 0, jnp.sin, jax.checkpoint(jnp.exp), x),
        "indexing": (x.at[indices].add(1.0), jnp.take(x, indices + 2), jnp.pad(x, 1), jnp.split(x, 3)),
        "constants": (x @ jnp.arange(6.0).reshape(3, 2), x * np.array([0.5, -0.0, np.inf]), 2.0, True),
        "derivatives": jax.value_and_grad(lambda x: jax.nn.softplus(x).sum())(x),
        "random": jax.random.uniform(key),
    }

def create_adder(constant):
    return lambda x: x + constant

def call_back(x):
    return jax.pure_callback(lambda value: value + 1, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
"""

X = np.arange(3.0)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Give the test empty caches, and a record of the code that ignores what earlier tests have modified."""
    monkeypatch.setenv("COPULA_PPL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("COPULA_PPL_CACHE_SIZE_MIB", "16")
    monkeypatch.setattr(_jit, "MEMORY_CACHE", MemoryCache())
    monkeypatch.setattr(_code_state, "MODIFICATION_SEEN", threading.Event())
    monkeypatch.setattr(_jit, "MODIFICATION_SEEN", _code_state.MODIFICATION_SEEN)
    snapshot = _code_state._snapshot
    namespaces = [(namespace, dict(namespace)) for namespace, _ in snapshot.namespaces]
    registries = [(get_registry, dict(get_registry())) for get_registry, _ in snapshot.registries]
    monkeypatch.setattr(_code_state, "_snapshot", replace(snapshot, namespaces=namespaces, registries=registries))
    return tmp_path / "programs"


@pytest.fixture
def module(cache_directory, tmp_path, monkeypatch):
    """Yield a module that counts as part of the package, in the runtime scope."""
    (path := tmp_path / "functions.py").write_text(MODULE_SOURCE)
    specification = importlib.util.spec_from_file_location("copula_ppl._test_functions", path)
    module = importlib.util.module_from_spec(specification)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    specification.loader.exec_module(module)
    with enter_runtime_scope():
        yield module


def count_traces(module, function, *args, **kwargs):
    """Return how many traces a call makes without the programs in memory, as in a new process."""
    _jit.MEMORY_CACHE.cache_clear()
    module.traces.clear()
    function(*args, **kwargs)
    return len(module.traces)


def test_loaded_program_gives_the_outputs_of_jax_jit_without_tracing(module):
    columns = {"a": X, "b": 1.5, "c": jnp.arange(2), "d": np.float32(3)}
    expected = jax.jit(module.describe.__wrapped__)(columns)
    for function in (module.describe, module.describe.eval_shape):
        assert [count_traces(module, function, columns, unused=X) for _ in range(2)] == [1, 0]
        assert jax.tree.map(jax.typeof, function(columns, unused=X)) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(assert_array_equal, module.describe(columns, unused=X), expected)


def test_loaded_jaxpr_computes_the_same_values_without_tracing(module):
    arguments = X, np.array([0, 1]), np.zeros(2, np.uint32)
    assert [count_traces(module, module.use_many_primitives.trace, *arguments) for _ in range(2)] == [1, 0]
    traced = module.use_many_primitives.trace(*arguments)
    outputs = jax.jit(jaxpr_as_fun(traced.jaxpr))(*arguments)
    jax.tree.map(assert_allclose, traced.out_tree.unflatten(outputs), module.use_many_primitives(*arguments))


def test_calls_that_differ_have_distinct_programs(module):
    options = [1, 1.0, True, "1", (1,), (1.0,), 0.0, -0.0, cp.priors.Horseshoe(), cp.families.Normal()]
    calls = [({"a": X}, option) for option in options]
    calls += [({"a": value},) for value in (X, X[:2], X.astype(int), 1.0, np.float64(1))] + [({"b": X},)]
    for expected_count in (1, 0):
        assert {count_traces(module, module.describe.eval_shape, *call) for call in calls} == {expected_count}


def test_settings_are_part_of_the_key(module, monkeypatch):
    assert count_traces(module, module.add_constant.eval_shape, X) == 1
    for context in (jax.default_matmul_precision("highest"), numpyro.validation_enabled(False)):
        with context:
            assert [count_traces(module, module.add_constant.eval_shape, X) for _ in range(2)] == [1, 0]
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert count_traces(module, module.add_constant.eval_shape, X) == 1
    monkeypatch.setattr(_code_state._snapshot, "source_digest", "the next release")
    assert count_traces(module, module.add_constant.eval_shape, X) == 1


def test_lambdas_on_one_line_have_distinct_programs(module, cache_directory):
    for _ in range(2):
        _jit.MEMORY_CACHE.cache_clear()
        assert_array_equal(module.apply_function(Partial(module.increment), X), X + 1)
        assert_array_equal(module.apply_function(Partial(module.decrement), X), X - 1)
    assert len(list(cache_directory.iterdir())) == 2


def test_user_code_closures_and_callbacks_are_not_stored(module, cache_directory):
    @dataclass(frozen=True)
    class UserOption:
        value: int = 1

    class UserPrior(cp.priors.Horseshoe):
        pass

    for function in (lambda x: x + 1, module.create_adder(1), module.call_back):
        assert_array_equal(module.apply_function(Partial(function), X), X + 1)
    for option in (UserOption(), UserPrior(), UserPrior, object(), module.Description((UserOption(),), 1)):
        module.describe.eval_shape({"a": X}, option)
    assert_array_equal(jit(lambda x: x + X)(X), 2 * X)
    assert not list(cache_directory.iterdir())


def test_name_of_a_user_family_is_not_stored(module, cache_directory):
    class UserFamily(cp.families.Normal):
        name = "program_cache_test"

    module.describe.eval_shape({"a": X}, ("program_cache_test",))
    assert not list(cache_directory.iterdir())
    cp.register_cdf(type("UserDistribution", (dist.Normal,), {}), lambda d, x: x)
    assert [count_traces(module, module.describe.eval_shape, {"a": X}, "normal") for _ in range(2)] == [1, 0]
    del UserFamily
    gc.collect()  # Its name would otherwise stay a valid `family`.


def test_modified_code_neither_loads_nor_stores(module, cache_directory):
    original = module.add_constant(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "MAX_CHUNK_ROWS", 1)
        _jit.MEMORY_CACHE.cache_clear()
        assert_array_equal(module.add_constant(X), X + 1)
    assert count_traces(module, module.add_constant, X) == 0
    assert_array_equal(module.add_constant(X), original)
    assert len(list(cache_directory.iterdir())) == 1


def test_nested_trace_of_modified_code_is_never_stored(module, cache_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "MAX_CHUNK_ROWS", 1)
        jax.make_jaxpr(module.add_constant)(X)
    module.apply_function(Partial(module.add_constant), X)
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize(
    "modify",
    [
        lambda patch: patch.setattr(cp.families.Normal, "link", lambda self, y: y),
        lambda patch: patch.setattr(executor, "split_rows", print),
        lambda patch: patch.setattr(dist.Normal, "log_prob", lambda self, x: x),
        lambda patch: patch.setattr(jnp, "exp", jnp.exp2),
        lambda patch: patch.setitem(RULES, dist.Normal, RULES[dist.Cauchy]),
        lambda patch: patch.setitem(RULES, dist.VonMises, RULES[dist.Cauchy]),
    ],
)
def test_modification_is_detected(cache_directory, modify):
    assert _code_state.check_code_state() is not None
    with pytest.MonkeyPatch.context() as patch:
        modify(patch)
        assert _code_state.check_code_state() is None
    assert _code_state.check_code_state() is not None


def test_patch_of_numpyro_before_the_import_is_detected(cache_directory, monkeypatch):
    monkeypatch.setattr(dist.Normal, "log_prob", lambda self, x: x)
    _code_state._snapshot = None
    _code_state.record_code_state()
    assert _code_state.check_code_state() is None


def test_entry_holds_no_value_name_or_path_of_the_user(module, cache_directory):
    module.describe({"blood_pressure": np.full(3, 123.456)})
    (content,) = map(type(cache_directory).read_bytes, cache_directory.iterdir())
    for secret in (b"blood_pressure", np.float64(123.456).tobytes(), b"test_programs"):
        assert secret not in content


def test_ordinal_levels_are_stored_only_if_they_are_small_integers(module, cache_directory):
    for levels in ((0.25, 1.0), (41_000.0, 52_000.0)):
        module.describe.eval_shape({"a": X}, (cp.families.Ordinal(levels),))
    assert not list(cache_directory.iterdir())
    module.describe.eval_shape({"a": X}, (cp.families.Ordinal((1.0, 2.0, 5.0)),))
    assert len(list(cache_directory.iterdir())) == 1


def test_loaded_jaxpr_keeps_ndtri_exp_as_one_primitive(module, cache_directory):
    score_from_tails.trace(-X, -X)
    assert len(list(cache_directory.iterdir())) == 1
    assert "ndtri_exp" in {equation.primitive.name for equation in score_from_tails.trace(-X, -X).jaxpr.eqns}


def test_entry_that_cannot_be_loaded_is_replaced(module, cache_directory):
    expected = module.add_constant(X)
    (path,) = cache_directory.iterdir()
    disk_cache, key = _jit.open_disk_cache(), bytes.fromhex(path.name)
    disk_cache.write_entry(key, disk_cache.read_entry(key).partition(b"\n")[0] + b"\nanother format")
    assert [count_traces(module, module.add_constant, X) for _ in range(2)] == [1, 0]
    assert_array_equal(module.add_constant(X), expected)


def test_transformations_and_calls_outside_the_scope_use_jax_jit(cache_directory):
    compute_power = jit(lambda x, exponent: x**exponent, static_argnums=1)
    with enter_runtime_scope():
        assert_allclose(jax.vmap(jax.grad(compute_power), (0, None))(X, 3), 3 * X**2)
    assert compute_power(X, exponent=2).dtype == np.float32
    assert not cache_directory.exists()


def test_committed_arguments_give_committed_outputs(module):
    for _ in range(2):
        _jit.MEMORY_CACHE.cache_clear()
        assert module.add_constant(jax.device_put(X, jax.devices()[0])).committed
        assert not module.add_constant(X).committed


def test_concurrent_calls_trace_once(module):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_in_runtime_scope(module.add_constant), [X] * 8))
    assert len(module.traces) == 1


def test_least_recently_used_programs_are_freed(module, monkeypatch):
    monkeypatch.setenv("COPULA_PPL_CACHE_MEMORY_MIB", "0")
    monkeypatch.setattr(_jit, "MEMORY_CACHE", MemoryCache(min_program_count=3))
    references = []
    for constant in range(5):
        function = module.create_adder(constant)
        references.append(weakref.ref(function))
        module.apply_function(Partial(function), X)
        module.add_constant(X)
    assert module.traces.count(None) == 1
    module.traces.clear()
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, True, False, False]


STATIC_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab\\|\udc80", max_size=4),
    lambda items: st.lists(items, max_size=3) | st.tuples(items, items) | st.dictionaries(st.text("ab"), items),
    max_leaves=6,
)


@given(STATIC_VALUES, st.sets(st.text("ab\\|", max_size=3), max_size=3))
def test_decoding_inverts_encoding(value, hidden_strings):
    text = json.dumps(Encoder(hidden_strings).encode_value(value))
    assert repr(Decoder(hidden_strings).decode_value(json.loads(text))) == repr(value)


def test_arrays_and_foreign_globals_have_no_encoding():
    with pytest.raises(UnencodableError):
        Encoder().encode_value((X,))
    with pytest.raises(UnencodableError):
        Decoder().decode_value(["global", "os", "getcwd"])


FIT_SCRIPT = """
import json, logging, jax, numpy as np, copula_ppl as cp

messages, settings = [], dict(jax.config.values)
logger = logging.getLogger("copula_ppl.cache")
logger.setLevel(logging.DEBUG)
logger.addFilter(lambda record: messages.append(record.getMessage()))
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 2))
Y = X + rng.normal(size=(60, 2)) @ [[1, 0.7], [0, 0.7]]
joint = cp.MultiTaskCopula(random_state=0).fit(X, Y).predict_dist(X[:5])
results = [joint.log_prob(Y[:5]).tolist(), joint.sample(3, random_state=0).tolist()]
assert {name for name, value in jax.config.values.items() if value != settings[name]} <= {
    "jax_persistent_cache_min_entry_size_bytes"  # JAX sets it when it opens its own cache.
}
print(json.dumps([results, messages]))
"""


@pytest.mark.slow
def test_second_process_loads_every_program_of_a_default_fit(tmp_path):
    def run_process(size_mib):
        environment = os.environ | {
            "COPULA_PPL_CACHE_DIR": str(tmp_path),
            "COPULA_PPL_CACHE_SIZE_MIB": size_mib,
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        process = subprocess.run([sys.executable, "-c", FIT_SCRIPT], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    # The first process fills JAX's own cache, whose executables must not be copied into the package's.
    (expected, _), (first_results, _), (second_results, messages) = map(run_process, ["0", "64", "64"])
    assert first_results == second_results == expected
    assert messages
    assert all(message.endswith("was loaded.") for message in messages), messages
