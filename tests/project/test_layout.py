"""The shape of the package. import-linter holds the order of its layers."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import kit.course

ROOT = Path(kit.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("kit/**/*.py")
}


def imported_by(path):
    """With the imports inside functions, and those that only a type checker reads."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_no_folder_has_more_than_14_python_files():
    sizes = Counter(path.parent for path in FILES.values())
    assert {folder: size for folder, size in sizes.items() if size > 14} == {}


def test_no_modules_import_each_other_in_a_circle():
    imports = {name: FILES.keys() & imported_by(path) for name, path in FILES.items()}
    assert imports["kit.core.files"] >= {"kit.core.errors"}
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the circle


def test_no_folder_hides_a_public_function():
    for package in (kit, kit.course):
        assert not {f"{package.__name__}.{name}" for name in package.__all__} & FILES.keys()
