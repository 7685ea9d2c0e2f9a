"""The package's shape: imports point one way, and the trainer knows no method."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import torch

import fastdg
from fastdg.encoding.kinds import ENCODERS
from fastdg.methods import METHODS
from fastdg.objectives import OBJECTIVES

PACKAGE = Path(fastdg.__file__).parent
# From the top down. A module may import from its own layer and from those below it.
LAYERS = [
    {"__main__", "cli"},
    {"tuning", "adapting", "estimators"},
    {"experiment"},
    {"predicting"},
    {"learners"},
    {"methods"},
    {"train"},
    {"encoding", "reading", "data", "models", "objectives", "identity", "migrations", "outputs"},
    {"nn", "augmenting", "losses", "matching", "mixing", "reference", "kernels", "_shared", "_C"},
]
FILES = {
    ".".join(["fastdg", *file.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"
}


def depth(module):
    found = [place for place, layer in enumerate(LAYERS) if module.split(".")[1] in layer]
    assert found, f"{module} is in no layer"
    return found[0]


def imported(file):
    """The package's modules that a file imports, in functions too. A public name is traced to where it is defined."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("fastdg."))
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            for name in (alias.name for alias in node.names if node.module.startswith("fastdg")):
                if f"{node.module}.{name}" in FILES:
                    yield f"{node.module}.{name}"
                elif node.module != "fastdg":
                    yield node.module
                else:
                    yield getattr(fastdg, name).__module__ if name in fastdg.__all__ else f"fastdg.{name}"


IMPORTS = {module: set(imported(file)) for module, file in FILES.items()}


def test_imports_point_down():
    assert any(other.startswith("fastdg.train") for other in IMPORTS["fastdg.methods.erm"])
    assert [(one, other) for one in IMPORTS for other in IMPORTS[one] if depth(other) < depth(one)] == []


def test_no_imports_form_a_cycle():
    order = list(TopologicalSorter(IMPORTS).static_order())  # It raises an error that names the cycle.
    assert order.index("fastdg.experiment.job") < order.index("fastdg.experiment.experiment")


def test_the_trainer_names_no_method():
    names = {*METHODS, *(kind.__name__ for kind in METHODS.values())}
    pattern = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, names))})(?![a-z])", re.IGNORECASE)
    found = {
        file.name: pattern.findall(file.read_text().replace("data.transfer", ""))
        for file in (PACKAGE / "train").rglob("*.py")
    }
    assert found and {name: words for name, words in found.items() if words} == {}


def nodes_outside(*owners):
    """Each with where it is."""
    for module, file in FILES.items():
        if not module.removeprefix("fastdg.").startswith(owners):
            yield from (
                (f"{module}:{getattr(node, 'lineno', 0)}", node) for node in ast.walk(ast.parse(file.read_text()))
            )


def comparisons_outside(*owners):
    """Each side's source, and those of its items if it is a literal. Looking a name up in a literal is one too."""
    for place, node in nodes_outside(*owners):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            yield place, [ast.unparse(item) for side in sides for item in getattr(side, "elts", [side])]
        elif isinstance(node, ast.Dict):
            yield place, [ast.unparse(key) for key in node.keys if key]


def test_the_objective_is_asked_and_its_name_is_not_compared():
    names = "|".join(OBJECTIVES)
    named = re.compile(rf"'({names})'|({names.upper()})(\.name)?")
    found = [
        (place, sides)
        for place, sides in comparisons_outside("objectives", "reference")  # It is an oracle, and asks nothing.
        # Tokens are also what a tokeniser gives.
        if {*filter(named.fullmatch, sides)} - {"TOKENS"}
    ]
    assert found == []


def test_the_encoder_is_asked_and_its_kind_is_not_tested():
    kinds, classes = {repr(kind) for kind in ENCODERS}, {kind.__name__ for kind in ENCODERS.values()}
    found = [
        place
        for place, sides in comparisons_outside("encoding", "migrations")
        if kinds & set(sides) and any(re.fullmatch(r"(?!(.*\.)?(task|raw)\.kind).*\.kind", side) for side in sides)
    ]
    for place, node in nodes_outside("encoding"):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            found += [place] * bool(classes & set(re.findall(r"\w+", ast.unparse(node.args[1]))))
    assert found == []


def test_only_the_migrations_know_an_older_release():
    words = re.compile(r"encoding_version|plain_backbone|c2c6c19|5f28a95|50fe503|fastdg 0\.\d", re.IGNORECASE)
    assert [module for module, file in FILES.items() if words.search(file.read_text())] == ["fastdg.migrations"]


def test_pytorchs_private_names_are_in_one_module():
    objects = torch.ones(1), torch.nn.Identity(), torch.optim.SGD([torch.ones(1)])
    members = {name for one in objects for name in dir(one) if re.match("_[a-z]", name)}
    members -= {"_load_from_state_dict"}  # PyTorch's manual says to override it.
    assert members >= {"_version", "_modules", "_optimizer_step_pre_hooks"}
    found = []
    for place, node in nodes_outside("_shared._private"):
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            found += [place] * (node.attr in members and ast.unparse(node.value) != "self")
        else:
            continue
        found += [place for path in paths if re.match(r"(torch|nn|F)(\.\w+)*\._[A-Za-z]", path)]
    assert found == []
