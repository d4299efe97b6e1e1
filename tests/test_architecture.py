"""The layering rule of docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

import copula_ppl as cp

PACKAGE_DIRECTORY = Path(cp.__file__).parent

LAYERS = [
    "_runtime",
    "storage",
    "_numerics",
    "_data",
    "distributions",
    "inference",
    "families",
    "priors",
    "marginals",
    "dependence",
    "prediction",
    "links",
    "_fitting",
    "_diagnostics",
    "_estimator",
    "_evaluation",
    "forecasting",
    "plots",
]
"""Each imports only from those before it."""


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


PATHS = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}


def find_imports(path):
    """Yield the module and the name of every import from the package, including local and type-checking imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in PATHS:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in PATHS else node.module, alias.name
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in PATHS)


IMPORTS = [(source, *target) for source, path in PATHS.items() if "." in source for target in find_imports(path)]


def get_layer(module_name):
    return module_name.split(".")[1]


def test_every_subpackage_has_a_layer():
    assert {get_layer(name) for name in PATHS if "." in name} == set(LAYERS)


def test_layers_import_only_from_earlier_layers():
    violations = {
        (source, target)
        for source, target, _ in IMPORTS
        if LAYERS.index(get_layer(target)) > LAYERS.index(get_layer(source))
    }
    assert not violations


def test_dependence_imports_neither_marginals_nor_inference():
    layers = {get_layer(target) for source, target, _ in IMPORTS if get_layer(source) == "dependence"}
    assert not layers & {"marginals", "inference"}


def test_no_layer_imports_a_private_module_or_name_of_another():
    violations = {
        (source, target, name)
        for source, target, name in IMPORTS
        if get_layer(source) != get_layer(target)
        and any(part.startswith("_") for part in [*target.split(".")[2:], name])
    }
    assert not violations


def test_modules_have_no_import_cycle():
    sorter = graphlib.TopologicalSorter()
    for source, target, _ in IMPORTS:
        sorter.add(source, target)
    assert len(list(sorter.static_order())) > len(LAYERS)  # A cycle raises a CycleError that lists it.
