import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyro_vbc

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_everything_and_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("pyro_vbc", "guides"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [str(p.relative_to(source).as_posix()) for p in source.glob("*/**/*.*")]
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    assert packed == {re.sub("^guides", "pyro_vbc/guides", name) for name in files}

    code = (
        "import sys; from pyro_vbc.cli import main; status = main(['train', "
        "'--epochs', '1', '--out', 'run']);"
        "print(sys.modules['pyro_vbc.guides.lvvc'].__file__); sys.exit(status)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], env=env, check=True, capture_output=True, text=True)
    assert str(tmp_path / "site") in done.stdout and Path("run/report.html").exists()


def test_the_reference_lists_the_public_surface():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for name in [*pyro_vbc.__all__, *pyro_vbc.VBClassifier().get_params()]:
        assert re.search(rf"`{name}\b", reference), name
    assert all(getattr(pyro_vbc, name) for name in pyro_vbc.__all__)
