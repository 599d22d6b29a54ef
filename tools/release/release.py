"""Builds a self-contained package of kvtrie for each target, and a wheel for this machine."""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import sources
from targets import GLIBC, TARGETS, Target, package_folder, write_toolchain

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "release"
NOTICES = Path("share", "doc", "kvtrie", "notices")
NO_CACHES = shutil.ignore_patterns("__pycache__")
# A module with the stable ABI loads in the Python that built it, and in every later one.
PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def has_wheel(target: Target) -> bool:
    return target.system == "Linux" and target.is_this_machine


def configure(target: Target) -> Path:
    folder = BUILD / target.name
    found = sources.find(BUILD / "sources")
    settings = {
        "CMAKE_TOOLCHAIN_FILE": write_toolchain(target, folder / "toolchain"),
        "KVTRIE_BUNDLE": "ON",
        "KVTRIE_BUILD_TESTS": "OFF",
        "KVTRIE_PYTHON": "ON" if has_wheel(target) else "OFF",
        "Python_EXECUTABLE": sys.executable,
    } | {f"FETCHCONTENT_SOURCE_DIR_{name.upper()}": path for name, path in found.items()}
    flags = (f"-D{name}={value}" for name, value in settings.items())
    run(
        "cmake",
        "-S",
        ROOT,
        "-B",
        folder,
        "-G",
        "Ninja",
        "--log-level=WARNING",
        "-Wno-unused-cli",
        *flags,
    )
    return folder


def version_of(folder: Path) -> str:
    lines = (folder / "CMakeCache.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith("CMAKE_PROJECT_VERSION:")).split("=")[1]


def copy_notice(notice: Path, tree: Path, name: str) -> None:
    (tree / NOTICES / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(notice, tree / NOTICES / name)


def install(target: Target, folder: Path, tree: Path) -> None:
    """CMake installs the notices of the libraries. This adds those of what the compiler links."""
    run("cmake", "--install", folder, "--prefix", tree)
    zig = package_folder("ziglang")
    copy_notice(zig / "LICENSE", tree, "zig")
    for name in ("libcxx", "libcxxabi", "libunwind"):
        copy_notice(zig / "lib" / name / "LICENSE.TXT", tree, name)
    if target.system == "Windows":
        copy_notice(zig / "lib" / "libc" / "mingw" / "COPYING", tree, "mingw-w64")
    if target.system == "Linux":
        copy_notice(zig / "lib" / "libc" / "glibc" / "LICENSES", tree, "glibc")


def write_package(target: Target, folder: Path, scratch: Path, output: Path) -> Path:
    name = f"kvtrie-{version_of(folder)}-{target.name}"
    install(target, folder, scratch / name)
    shutil.copy(ROOT / "README.md", scratch / name)
    shutil.copytree(ROOT / "docs", scratch / name / "docs")
    shutil.copytree(ROOT / "samples", scratch / name / "samples", ignore=NO_CACHES)
    (scratch / name / "spec").mkdir()
    for page in ROOT.glob("spec/*.md"):
        shutil.copy(page, scratch / name / "spec")
    if target.system == "Windows":
        return Path(shutil.make_archive(str(output / name), "zip", scratch, name))
    return Path(
        shutil.make_archive(str(output / name), "gztar", scratch, name, owner="root", group="root")
    )


def write_wheel(target: Target, folder: Path, scratch: Path, output: Path) -> Path:
    from scikit_build_core.build import prepare_metadata_for_build_wheel

    tree = scratch / "wheel"
    package = tree / "kvtrie"
    shutil.copytree(ROOT / "tools" / "python" / "kvtrie", package, ignore=NO_CACHES)
    install(target, folder, package)
    shutil.copy(folder / "python" / "kvtrie" / "_native.abi3.so", package)
    for file in importlib.metadata.files("nanobind") or []:
        if file.name == "LICENSE":
            copy_notice(Path(str(file.locate())), package, "nanobind")
    copy_notice(
        package_folder("nanobind") / "ext/robin_map/include/tsl/robin_map.h", package, "robin-map"
    )

    tag = "{}-abi3-manylinux_{}_{}_{}".format(PYTHON_TAG, *GLIBC, target.processor)
    metadata = tree / prepare_metadata_for_build_wheel(str(tree))
    (metadata / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: kvtrie\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    run(sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", output)
    return output / f"kvtrie-{version_of(folder)}-{tag}.whl"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run release", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    names = parser.parse_args().targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    os.chdir(ROOT)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    # These would be flags for another compiler.
    for variable in ("CFLAGS", "CPPFLAGS", "CXXFLAGS", "LDFLAGS"):
        os.environ.pop(variable, None)
    output = ROOT / "dist"
    output.mkdir(exist_ok=True)
    for target in (TARGETS[name] for name in names):
        folder = configure(target)
        parts = ["kvtrie", "kvtrie_python"] if has_wheel(target) else ["kvtrie"]
        run("cmake", "--build", folder, "--target", *parts)
        for write in (write_package, write_wheel) if has_wheel(target) else (write_package,):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                written = write(target, folder, Path(scratch), output)
            print(f"{written.relative_to(ROOT)}: {written.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"release: {error.cmd[0]} failed; its own lines above say why")
