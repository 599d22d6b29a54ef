"""Finds the bundled libraries' sources in package archives, so that CMake need not fetch them.

A build then needs only conda-forge and Debian's mirror, and not a dozen projects' own sites. Each
function returns a folder for each name that tools/cmake/dependencies.cmake gives a library.
"""

import getpass
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

# These are used as headers.
CONDA_PACKAGES = {
    "eigen": "eigen",
    "fmt": "fmt",
    "highway": "libhwy",
    "httplib": "cpp-httplib",
    "json": "nlohmann_json",
    "xtensor": "xtensor",
    "xtl": "xtl",
    "xxhash": "xxhash",
}
# These are compiled, and conda-forge has them built for few of the targets. Each is a source
# package and the release of Debian that it comes from. Debian 13's Highway is too old.
DEBIAN_PACKAGES = {
    "boost": ("boost1.88", "trixie"),
    "hdf5": ("hdf5", "trixie"),
    "highway": ("highway", "forky"),
    "libaec": ("libaec", "trixie"),
    "zlib": ("zlib", "trixie"),
    "zstd": ("libzstd", "trixie"),
}
DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def from_conda() -> dict[str, Path]:
    """Returns the unpacked packages of the environment that this Python belongs to, if any."""
    records = (json.loads(path.read_text()) for path in Path(sys.prefix).glob("conda-meta/*.json"))
    folders = {record["name"]: Path(record["extracted_package_dir"]) for record in records}
    return {
        name: folders[package]
        for name, package in CONDA_PACKAGES.items()
        if package in folders and folders[package].is_dir()
    }


def debian_mirror() -> str | None:
    if not shutil.which("apt-get") or not DEBIAN_KEYS.exists():
        return None
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return next(iter(subprocess.check_output(command, text=True).split()), None)


def as_boost_releases_it(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Debian keeps each library's headers in its own folder. A release has them all in boost/."""
    if header := re.fullmatch(r"([^/]+)/libs/[^/]+(?:/[^/]+)?/include/(boost/.+)", member.name):
        return member.replace(name="/".join(header.groups())) if member.isfile() else None
    is_needed = re.fullmatch(r"[^/]+/(LICENSE.*|libs/program_options/src/.+)", member.name)
    return member if is_needed else None


def unpack(archive: Path, folder: Path) -> None:
    """Unpacks the one folder that the archive has."""
    draft = archive.with_name("unpacked")
    with tarfile.open(archive) as files:
        members = filter(None, map(as_boost_releases_it, files)) if folder.name == "boost" else None
        files.extractall(draft, members, filter="data")
    next(draft.iterdir()).rename(folder)


def from_debian(folder: Path) -> dict[str, Path]:
    """Fetches them into the folder from this machine's mirror, if it runs Debian."""
    folders = {name: folder / name for name in DEBIAN_PACKAGES}
    missing = [name for name, source in folders.items() if not source.is_dir()]
    if not missing:
        return folders
    if (mirror := debian_mirror()) is None:
        return {}
    apt = folder / "apt"
    shutil.rmtree(apt, ignore_errors=True)
    (apt / "lists" / "partial").mkdir(parents=True)
    releases = sorted({release for _, release in DEBIAN_PACKAGES.values()})
    (apt / "sources.list").write_text(
        "".join(f"deb-src [signed-by={DEBIAN_KEYS}] {mirror} {name} main\n" for name in releases)
    )
    settings = {
        "Dir::Etc::SourceList": apt / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": apt / "lists",
        "Dir::Cache": apt,
        "APT::Sandbox::User": getpass.getuser(),
    }
    command = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*command, "update"], check=True)
    for name in missing:
        package, release = DEBIAN_PACKAGES[name]
        fetch = [*command, "source", "--only-source", "--download-only", f"{package}/{release}"]
        subprocess.run(fetch, cwd=apt, check=True, stdout=subprocess.DEVNULL)
        unpack(next(apt.glob(f"{package}_*.orig.tar.?z")), folders[name])
    shutil.rmtree(apt)
    return folders


def find(folder: Path) -> dict[str, Path]:
    conda, debian = from_conda(), from_debian(folder)
    # Highway is nearly all headers, and those of Debian's version lose AVX-512 under Clang 22. So
    # Debian gives only the three files that tell what a CPU can do.
    if (headers := conda.pop("highway", None)) and "highway" in debian:
        shutil.copytree(headers / "include", debian["highway"], dirs_exist_ok=True)
    return conda | debian
