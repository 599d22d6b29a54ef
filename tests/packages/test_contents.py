"""What the packages hold, and that the Linux one and the wheel need nothing else."""

import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Server, free_port, prose, wait_until

CACHES = sorted((ROOT / "samples" / "caches").iterdir())
BUNDLED = [
    "boost",
    "eigen",
    "fmt",
    "hdf5",
    "highway",
    "httplib",
    "json",
    "libaec",
    "libcxx",
    "xtensor",
    "zlib",
    "zstd",
]
TARGETS = ["linux-x86_64", "linux-aarch64", "windows-x86_64", "macos-arm64"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_package_is_small_and_has_its_notices(target, packages):
    assert packages.file(target).stat().st_size < 15e6
    tree = packages.tree(target)
    notices = tree / "share" / "doc" / "kvtrie" / "notices"
    for name in BUNDLED:
        assert max(path.stat().st_size for path in (notices / name).iterdir()) > 500, name


@pytest.mark.parametrize("program", ["bin/kvtrie", "lib/kvtrie/kvtrie-hdf5"])
def test_a_macos_program_is_for_apple_silicon_and_needs_only_the_system(program, packages):
    content = (packages.tree("macos-arm64") / program).read_bytes()
    magic, cpu, _, kind, count = struct.unpack_from("<5I", content)
    assert (magic, cpu, kind) == (0xFEEDFACF, 0x0100000C, 2)
    load_library, signature = 0xC, 0x1D
    commands, at = [], 32
    for _ in range(count):
        code, size = struct.unpack_from("<2I", content, at)
        commands.append((code, content[at + 24 : at + size].rstrip(b"\0")))
        at += size
    assert [name for code, name in commands if code == load_library] == [
        b"/usr/lib/libSystem.B.dylib"
    ]
    # macOS runs no program for this CPU that is not signed.
    assert signature in dict(commands)


def check_commands(call, model):
    """`call` runs the program, and finds llama-server on its PATH."""
    call("pack", "a.kvt", *(shutil.copy(path, path.name) for path in CACHES))
    call("verify", "a.kvt")
    call("unpack", "a.kvt", "-o", "out")
    assert all(Path("out", path.name).read_bytes() == path.read_bytes() for path in CACHES)
    call("capture", "b.kvt", "-m", model, "--name", "s", "--prompt", prose(1, 300))
    assert call("resume", "b.kvt", "s", "-m", model, "--prompt", " sea", "-n", "4", "--ignore-eos")


def test_the_linux_program_works_in_a_bare_debian(packages, tiny, current, monkeypatch):
    tree = packages.tree("linux-x86_64")
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("NOT TESTED in a bare Debian, which needs root and debootstrap")
    root = Path("root").resolve()
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
    assert not [path for name in ("python*", "cc", "gcc*") for path in root.glob(f"usr/bin/{name}")]
    shutil.copytree(tree, root / "opt" / "kv trie")
    shutil.copy(current, root / "usr" / "bin" / "llama-server")
    model = shutil.copy(os.environ.get("KVTRIE_MODEL") or tiny("llama"), root / "root" / "m.gguf")
    model = Path(model).name
    monkeypatch.chdir(root / "root")
    inside = ["unshare", "--mount", "--mount-proc", f"--root={root}", "--wd=/root"]
    inside += ["env", "-i", "PATH=/usr/bin", "/opt/kv trie/bin/kvtrie"]
    check_commands(lambda *words: subprocess.check_output([*inside, *words]), model)

    reused = []
    for characters in (400, 500):
        proxy = Server(free_port())
        server = ["llama-server", "-m", model, "-c", "2048", "-t", "1", "--port", str(proxy.port)]
        with subprocess.Popen([*inside, "serve", "c.kvt", "--", *server]) as process:
            try:
                wait_until(proxy.is_healthy, process)
                timings = proxy.complete(prose(2, 500)[:characters], 2)["timings"]
                reused.append(timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"]))
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 0
            finally:
                process.kill()
    assert reused[0] == 0 and reused[1] > 0.7


def test_the_wheel_installs_and_pypi_would_take_it(tiny, current):
    wheels = sorted(ROOT.glob("dist/*.whl"), key=os.path.getmtime)
    if not wheels:
        pytest.skip("NOT TESTED: `./run release` has written no wheel")
    wheel = wheels[-1]
    assert wheel.stat().st_size < 20e6 and "-abi3-manylinux_" in wheel.name
    for folder in ("venv", "checks"):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    Path("servers").mkdir()
    Path("servers/llama-server").symlink_to(current)

    def call(*words):
        bare = {"PATH": str(Path("servers").resolve())}
        return subprocess.check_output([*map(str, words)], env=bare)

    subprocess.run(["venv/bin/pip", "install", "-q", wheel], check=True)
    check_commands(lambda *words: call("venv/bin/kvtrie", *words), tiny("llama"))
    call("venv/bin/python", Path(__file__).with_name("uses_module.py"))

    subprocess.run(
        ["checks/bin/pip", "install", "-q", "auditwheel", "abi3audit", "twine"], check=True
    )
    platform = wheel.stem.rpartition("-")[2]
    verdict = " ".join(call("checks/bin/auditwheel", "show", wheel).decode().split())
    allowed = verdict.partition('platform tag: "')[2].partition('"')[0]
    assert allowed.startswith("manylinux_2_") and allowed <= platform, verdict
    call("checks/bin/abi3audit", "--strict", wheel)
    call("checks/bin/twine", "check", "--strict", wheel)
