"""The import order of the packages and subpackages, and the size of each directory."""

import ast
import collections
import graphlib
import importlib

import pytest

from tests.fixtures import PACKAGES, ROOT

MAX_MODULES_PER_DIRECTORY = 16
# A layer imports only from itself and from earlier layers. "*" is a package's other modules.
LAYERS = {
    "offline_agents": (
        *("*", "datasets", "normalisation train_state training", "onnx_policy", "environments"),
        *("dynamics", "behaviour", "attacks", "agents", "checkpoints", "loading"),
    ),
    "certify": (
        *("*", "approximation", "validation options", "margins", "robustness", "model_based"),
        *("nested", "dice", "importance", "result_file deployment"),
    ),
    "denoiser": ("*",),
    "experiments": (
        *("configs", "runtime", "certification", "reporting", "calibration studies benchmarks"),
        *("jobs", "*"),
    ),
}
FORBIDDEN_IMPORTS = {
    "offline_agents": {"certify", "denoiser", "experiments"},
    "certify": {"denoiser", "experiments"},
    "denoiser": {"certify", "experiments"},
    "experiments": set(),
}


def list_imports(path):
    """The dotted name of every module or attribute that the file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def find_modules(package):
    paths = (path for path in (ROOT / package).rglob("*.py") if path.parent.name != "peers")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


def get_layer_index(dotted_name):
    package, child, *_ = dotted_name.split(".")
    indices = {name: i for i, layer in enumerate(LAYERS[package]) for name in layer.split()}
    return indices.get(child, indices["*"])


@pytest.mark.parametrize("package", PACKAGES)
def test_package_imports_no_forbidden_package(package):
    paths = find_modules(package).values()
    imported = {name.partition(".")[0] for path in paths for name in list_imports(path)}
    assert paths and not imported & (FORBIDDEN_IMPORTS[package] | {"tensorflow", "torch", "pickle"})


@pytest.mark.parametrize("package", PACKAGES)
def test_layer_imports_no_later_layer(package):
    imports = [
        (module, name)
        for module, path in find_modules(package).items()
        for name in list_imports(path)
        if name.startswith(f"{package}.")
    ]
    assert imports
    assert [pair for pair in imports if get_layer_index(pair[1]) > get_layer_index(pair[0])] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_every_subpackage_has_a_layer(package):
    subpackages = {path.parent.name for path in (ROOT / package).glob("*/__init__.py")}
    assert subpackages <= set(" ".join(LAYERS[package]).split())


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_have_no_cycle(package):
    modules = find_modules(package)
    dependencies = {
        module: {x for name in list_imports(path) for x in (name, name.rpartition(".")[0])}
        & modules.keys()
        for module, path in modules.items()
    }
    assert any(dependencies.values())
    assert set(graphlib.TopologicalSorter(dependencies).static_order()) == modules.keys()


@pytest.mark.parametrize("package", PACKAGES)
def test_directories_stay_within_the_module_limit(package):
    paths = (path for path in find_modules(package).values() if path.stem != "__init__")
    module_counts = collections.Counter(path.parent for path in paths)
    assert max(module_counts.values()) <= MAX_MODULES_PER_DIRECTORY, module_counts


@pytest.mark.parametrize("package", ["certify", "denoiser", "offline_agents"])
def test_every_public_name_loads(package):
    module = importlib.import_module(package)
    assert module.__all__ and all(getattr(module, name) for name in module.__all__)
