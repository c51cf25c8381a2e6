"""Make a package's entry points visible to a child process, without pip or a network."""

import os
import shutil
import subprocess
import sys
import tomllib


def install(package, site):
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    name, version = project["name"], project["version"]
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{key} = {module}" for key, module in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    for module in package.glob("*.py"):
        shutil.copy(module, site)


def python(site, *arguments):
    env = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
