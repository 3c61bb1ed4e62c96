"""The shape of the source: which way imports point, how large a folder is, and where its tests are."""

import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
MOST_MODULES = 12


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("lightning_rec", cache_dir=None)


@pytest.fixture(scope="module")
def folders(graph):
    """Each folder's path within the package, and how many modules it holds itself."""
    packages = {module for module in graph.modules if graph.find_children(module)}
    return {Path(*package.split(".")[1:]): len(graph.find_children(package) - packages) for package in packages}


def test_the_import_graph_has_every_source_file(graph):
    """A folder with no __init__.py would escape the checks below, and the wheel."""
    tops = {"lightning_rec": ROOT, **dict.fromkeys(["callbacks", "cuda_ext", "strategies"], ROOT / "lightning_rec")}
    paths = [file for top, parent in tops.items() for file in (parent / top).rglob("*.py")]
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths}
    assert names == graph.modules


def test_imports_keep_the_contracts_in_pyproject():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_module_imports_itself_by_any_path(graph):
    """The contracts compare siblings, and so miss a cycle between a folder's __init__.py and its modules."""
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_no_source_folder_has_too_many_modules(folders):
    assert {str(folder): count for folder, count in folders.items() if count > MOST_MODULES} == {}


def test_the_tests_have_the_shape_of_the_source(folders):
    tested = {file.parent.relative_to(ROOT / "tests") for file in (ROOT / "tests").rglob("test_*.py")}
    assert tested - {*folders, Path("support")} == set(), "these folders of tests mirror no source folder"
    # Deeper folders and private ones may be tested through the folder above them.
    public = {f for f in folders if not f.name.startswith("_") and f.parent in (Path(), Path("strategies"))}
    covered = {above for folder in tested for above in (folder, *folder.parents)}
    assert public - covered == set(), "these source folders have no folder of tests"
