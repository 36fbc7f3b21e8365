"""No module imports itself, directly or through others."""

import ast
import graphlib
import re

from tests.support.cli import ROOT


def assert_no_circle(imports):
    assert len(imports) > 10 and any(imports.values())
    graphlib.TopologicalSorter({name: used - {name} for name, used in imports.items()}).prepare()


def test_python_has_no_import_circle():
    """Imports inside functions, and those for types alone, count too."""
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "python").rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths or name == "tracediff._core" else node.module for name in names)

    assert_no_circle({name: set(imported(path)) for name, path in paths.items()})


def test_the_core_has_no_import_circle():
    source, imports = ROOT / "rust/core/src", {}
    for path in source.rglob("*.rs"):
        layer = path.relative_to(source).parts[0].removesuffix(".rs")
        if layer != "testing" and path.name != "tests.rs":
            code = path.read_text().partition("#[cfg(test)]\nmod tests {")[0]
            imports.setdefault(layer, set()).update(re.findall(r"\bcrate::([a-z_]+)", code))
    assert_no_circle(imports)


def test_only_the_rules_blame_and_only_one_module_classes_frames():
    source = ROOT / "rust/core/src"
    for path in source.rglob("*.rs"):
        code, layer = path.read_text().partition("#[cfg(test)]\nmod tests {")[0], path.relative_to(source).parts[0]
        if layer in ("wording", "evidence", "align"):
            assert not re.search(r"\b(Blame|Severity|culprits:|suspects:)", code), path
        if path != source / "model/frames.rs":
            assert not re.search(r'frame\.(file|function)\.(contains|ends_with|starts_with)\("', code), path
