"""The project as people get it: a wheel, or a git repository."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _copy_in(folder):
    copy = folder / "the repository"
    for name in ("kit", "notebooks"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def built_wheel(folder):
    build = [sys.executable, "-m", "build", "--wheel", "-o", folder / "dist", _copy_in(folder)]
    subprocess.run(build, check=True)
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    copy = _copy_in(folder)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return f"git+{copy.as_uri()}@main"
