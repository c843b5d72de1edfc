"""What keeps the package readable, beyond the layers that import-linter holds."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import sys
import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGE = ROOT / "torchrl_vllm"
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}

ALSO_IN_OTHER_LIBRARIES = {
    "_buffers",
    "_cache",
    "_extend",
    "_len",
    "_modules",
    "_offsets",
    "_step",
    "_tokenizer",
}


def nodes(*kinds):
    return [
        (path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)
    ]


def outside_imports():
    plain = [alias.name for _, node in nodes(ast.Import) for alias in node.names]
    return {*plain, *(node.module for _, node in nodes(ast.ImportFrom) if not node.level)}


def file_of(module):
    return module / "__init__.py" if module.is_dir() else module.with_suffix(".py")


def test_each_class_has_a_name_of_its_own():
    counts = collections.Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_imports_form_no_circle_even_for_types():
    imported = collections.defaultdict(set)
    for path, node in nodes(ast.ImportFrom):
        if node.level and path != PACKAGE / "__init__.py":  # That one imports a name only when it is used.
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                module = file_of(source / alias.name)
                imported[path].add(module if module in TREES else file_of(source))
    assert PACKAGE / "sync" / "delivery.py" in imported[PACKAGE / "sync" / "publisher.py"]
    graphlib.TopologicalSorter(imported).prepare()


def test_no_file_reaches_into_the_private_fields_of_anothers_objects():
    defined, used = collections.defaultdict(set), []
    for path, node in nodes(ast.FunctionDef, ast.AsyncFunctionDef):
        defined[node.name].add(path)
    for path, node in nodes(ast.Attribute):
        if ast.unparse(node.value) in ("self", "cls", "super()"):
            defined[node.attr].add(path)
        elif re.fullmatch(r"_[a-z].*", node.attr) and node.attr != "_replace":  # That is a named tuple's.
            used.append((path, node))
    reaches = {node.attr for path, node in used if defined[node.attr] and path not in defined[node.attr]}
    assert reaches <= ALSO_IN_OTHER_LIBRARIES


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {canonicalize_name(Requirement(line).name) for lines in lists for line in lines}
    providers = importlib.metadata.packages_distributions()
    tops = {name.partition(".")[0] for name in outside_imports()}
    undeclared = [
        top
        for top in tops - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, [top, *providers.get(top, ())]))
    ]
    assert undeclared == [] and "unittest" not in tops


FOLDERS = [path.parent for path in TREES if path.name == "__init__.py" and path.parent != PACKAGE]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(PACKAGE)))
def test_a_folder_names_its_parts(folder):
    named = set(re.findall(r"``(\w+)", ast.get_docstring(TREES[folder / "__init__.py"])))
    parts = {path.stem for path in folder.iterdir() if file_of(path) in TREES and path.name[0] != "_"}
    assert parts <= named
