import os
import tempfile

import platformdirs
import pytest

COMPILATION_CACHE = tempfile.TemporaryDirectory()  # xdist workers inherit the controller's path
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", COMPILATION_CACHE.name)
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))  # a size limit enables locking


def pytest_configure():
    """Applies the XLA options that shorten compilation, which dominates the tests' run time."""
    # Imported late, so that JAX sees the environment variables above.
    from offline_agents.compilation import CPU_COMPILER_OPTIONS

    # The other worker keeps the second core busy, so parallel code generation only adds work.
    options = CPU_COMPILER_OPTIONS | {"xla_cpu_parallel_codegen_split_count": 1}
    flags = (f"--{name}={str(value).lower()}" for name, value in options.items())
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Redirects the built-in datasets from the user's cache to a temporary directory."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platformdirs, "user_cache_path", lambda name: directory / name)
        yield directory


@pytest.fixture(scope="module", autouse=True)
def clear_jax_caches():
    """Clears JAX's caches after each module, or its programs would exhaust the memory maps."""
    yield
    import jax  # imported late, so that it sees the environment variables above

    jax.clear_caches()


@pytest.fixture(scope="module")
def without_optimisations():
    """Disables XLA's optimisations, for modules whose programs mostly spend time compiling."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def without_model_check(monkeypatch):
    """Isolates a model-free estimator: the dynamics model's interval no longer limits it."""
    import jax.numpy as jnp

    from certify.results import Diagnostics
    from certify.robustness.solution import Bound

    def apply_margins(measurement, alpha):
        lower = jnp.full((1, 1), 1e30)
        return Bound(lower, lower, -lower, Diagnostics.create(), faults={}, critic=None)

    for module in ("certify.nested.task", "certify.dice.fitted"):
        monkeypatch.setattr(f"{module}.measure_policy", lambda *_: (jnp.zeros(()), None))
    for module in ("certify.nested.task", "certify.dice.interval"):
        monkeypatch.setattr(f"{module}.apply_margins", apply_margins)
    certifier = "experiments.certification.offline.OfflineCertifier"
    monkeypatch.setattr(f"{certifier}.prepare_ensemble", lambda *_: None)
