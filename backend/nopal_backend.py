"""scikit-build-core, with Zig as the C compiler where there is no other that can build Nopal.

NOPAL_TARGET, such as aarch64-linux-gnu.2.17 or x86_64-windows-gnu, has Zig build for that system.
"""

import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scikit_build_core import build

ZIG = "ziglang>=0.17,<0.18"

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable

if TARGET := os.environ.get("NOPAL_TARGET"):  # the wheel's tag, which every hook must agree on
    os.environ["_PYTHON_HOST_PLATFORM"] = (
        "win_amd64"
        if "windows" in TARGET
        else "_".join(["manylinux", *TARGET.split(".")[1:], TARGET.split("-")[0]])
    )


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*_needs(), *build.get_requires_for_build_wheel(config_settings)]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*_needs(), *build.get_requires_for_build_editable(config_settings)]


def build_wheel(*arguments: Any, **options: Any) -> str:
    _choose_compiler()
    return str(build.build_wheel(*arguments, **options))


def build_editable(*arguments: Any, **options: Any) -> str:
    _choose_compiler()
    return str(build.build_editable(*arguments, **options))


def _needs() -> list[str]:
    if _has_compiler():
        return []
    os.environ["CMAKE_GENERATOR"] = "Ninja"
    return [ZIG, "ninja"]


def _has_compiler() -> bool:
    """Microsoft's lacks the vector types. A Mac has a `cc` that only offers to install one."""
    if TARGET:
        return False
    if os.environ.get("CC"):
        return True
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if found is None or sys.platform == "win32":
        return False
    command = [found, "-fsyntax-only", "-x", "c", "-"]
    return not subprocess.run(command, input=b"#include <math.h>", capture_output=True).returncode


def _choose_compiler() -> None:
    if not _needs():
        return
    if (package := find_spec("ziglang")) is None or package.origin is None:
        sys.exit(f"Nopal needs a C compiler, or else this: pip install '{ZIG}' ninja")
    zig = shutil.which("zig", path=Path(package.origin).parent)
    target = TARGET or _own_target()
    machine, system = target.split("-")[:2]
    # Naming a target also keeps Zig from tuning for this machine's processor. With -O2,
    # CMake's probes share the C library that Zig builds for the real thing.
    os.environ["CC"] = f'"{zig}" cc -target {target} -O2'
    os.environ.pop("CMAKE_C_COMPILER_LAUNCHER", None)  # it has a cache of its own
    names = {"linux": "Linux", "windows": "Windows", "macos": "Darwin"}
    defines = (
        f"-DCMAKE_SYSTEM_NAME={names[system]} -DCMAKE_SYSTEM_PROCESSOR={machine} -DNOPAL_ZIG=ON"
    )
    os.environ["CMAKE_ARGS"] = f"{os.environ.get('CMAKE_ARGS', '')} {defines}"


def _own_target() -> str:
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    linux = "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    return f"{machine}-" + {"win32": "windows-gnu", "darwin": "macos"}.get(sys.platform, linux)
