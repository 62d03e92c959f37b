"""The main job in a clean environment outside the checkout. These need git, and a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bayesirt as birt

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv") or os.environ.get("UV", "uv")
BATCH = """
import bayesirt as birt

data = birt.datasets.load("lsat")
models = {k: birt.IRT(data.select(persons=data.person_ids[k::2]), "Rasch") for k in range(2)}
fits = birt.fit_many(models, folder="fits", seed=1, progressbar=False)
print([fits[k].items()["difficulty"].round(6).tolist() for k in models])
"""
REPORT = """
import bayesirt as birt

birt.write_report(birt.IRT(birt.datasets.load("lsat")).fit("ml", seed=1), "report.html")
"""

pytestmark = pytest.mark.slow


def install_package(source, directory):
    """Return a new environment's interpreter, and environment variables that isolate its caches."""
    python = directory / "venv" / "bin" / "python"
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, directory / "venv"], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", python, source], check=True)
    return python, {"PATH": os.environ["PATH"], "HOME": str(directory / "home"), "MPLBACKEND": "agg"}


def test_the_quick_start_runs_from_a_read_only_installation(tmp_path):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    python, environment = install_package(next(tmp_path.glob("*.whl")), tmp_path)
    package = next(tmp_path.glob("venv/lib/*/site-packages/bayesirt"))
    # Root ignores permissions, so a file named __pycache__ prevents the creation of that directory.
    for directory, *_ in list(package.walk()):
        (directory / "__pycache__").touch()
    before = set(package.rglob("*"))
    script = shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path)
    subprocess.run([python, script, tmp_path], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "fims_item_curves.png").stat().st_size > 10_000
    subprocess.run([python, "-c", REPORT], cwd=tmp_path, env=environment, check=True)
    assert "Wright map" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert set(package.rglob("*")) == before


def test_two_processes_of_a_git_install_share_empty_caches_and_an_output_directory(tmp_path):
    python, environment = install_package(f"git+{ROOT.as_uri()}", tmp_path)
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([python, "-c", BATCH], **options) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second == subprocess.run([python, "-c", BATCH], check=True, **options).stdout
    assert [birt.load(path).data.n_persons for path in (tmp_path / "fits").glob("*.nc")] == [500, 500]
