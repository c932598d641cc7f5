"""The import graph of coteach3d.core.io."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from coteach3d.core import io

PACKAGE_DIRECTORY = Path(io.__file__).parent


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts
    return ".".join([io.__name__, *parts]).removesuffix(".__init__")


def find_imported_names(path):
    """Return the dotted names that `path` imports, also in functions and under TYPE_CHECKING."""
    imported_names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            imported_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported_names |= {
                node.module,
                *(f"{node.module}.{alias.name}" for alias in node.names),
            }
    return imported_names


def test_io_modules_have_no_import_cycle():
    paths_by_module = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    graph = {
        module_name: find_imported_names(path) & paths_by_module.keys()
        for module_name, path in paths_by_module.items()
    }
    import_order = list(TopologicalSorter(graph).static_order())  # raises CycleError
    options_index, schema_index, load_index = (
        import_order.index(f"{io.__name__}.{module_name}")
        for module_name in ("options", "labels.schema", "scans.load")
    )
    assert options_index < schema_index < load_index
