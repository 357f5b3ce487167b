"""What `lint-imports` and ruff cannot say of the source."""

import ast
import collections
import graphlib
from pathlib import Path

import grimp

import explorer

TREES = [ast.parse(x.read_text("utf-8")) for x in Path(explorer.__file__).parent.rglob("*.py")]


def test_no_files_import_each_other_in_a_circle():
    """An import inside a function, or for a type checker, counts too."""
    graph = grimp.build_graph("explorer", cache_dir=None)
    imports = {x: graph.find_modules_directly_imported_by(x) for x in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("explorer.graph.model") < order.index("explorer.api.program")


def test_no_two_classes_have_one_name():
    names = (x.name for tree in TREES for x in ast.walk(tree) if isinstance(x, ast.ClassDef))
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
