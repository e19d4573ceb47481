"""The scripts, and the installed package."""

import ast
import importlib.metadata
import re
import shutil
import sys
import tomllib
import zipfile

from harness import ROOT
from packaging.utils import canonicalize_name
from shell import finished

import ds_pipeline_data as dpd


def test_a_few_kills_at_random_instants_lose_and_repeat_nothing(environment):
    output = finished([sys.executable, "scripts/chaos.py", "--kills", "6"], environment)
    assert "have the rows, losses and weights of the uninterrupted run" in output


def test_the_benchmark_runs(environment):
    output = finished(
        [sys.executable, "scripts/benchmark.py", "--quick", "tokens", "loaders", "save", "scale", "head"], environment
    )
    assert "4x2048 tokens: ours / gather" in output


def test_the_wheel_runs_outside_the_checkout_and_the_import_is_light(tmp_path, environment):
    source = tmp_path / "source"
    for folder in ("ds_pipeline_data", "configs"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    finished([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source], environment)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/ds_pipeline_data/py.typed").exists()
    program = (
        "import sys, ds_pipeline_data as dpd\n"
        "print(dpd.__file__, [name for name in ('transformers', 'datasets', 'deepspeed') if name in sys.modules])\n"
        "from ds_pipeline_data.train.main import main\n"
        "from ds_pipeline_data.cli.main import main as command\n"
        "command(['init', 'quickstart'])\n"
        "sys.exit(main(['quickstart.yaml', 'model.stages=1', 'train.steps=2']))"
    )
    output = finished([sys.executable, "-c", program], {**environment, "PYTHONPATH": str(tmp_path / "site")}, tmp_path)
    assert output.startswith(f"{tmp_path}/site/ds_pipeline_data/__init__.py []")
    assert dpd.find_checkpoint(tmp_path / "runs/quickstart/checkpoints").step == 2


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name not in ("test", "benchmark")]
    requirements = [need for needs in [project["dependencies"], *extras] for need in needs]
    declared = {canonicalize_name(re.match(r"[\w-]+", need)[0]) for need in requirements}
    imported = set()
    for path in [*ROOT.glob("ds_pipeline_data/**/*.py"), *ROOT.glob("configs/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    others = imported - sys.stdlib_module_names - {"ds_pipeline_data"}
    distributions = importlib.metadata.packages_distributions()
    assert len(others) > 20
    assert [name for name in others if not declared & set(map(canonicalize_name, distributions[name]))] == []
