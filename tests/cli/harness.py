"""What the tests of the built program share."""

import contextlib
import json
import os
import re
import socket
import struct
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import tiny_gguf

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("KVTRIE_PROGRAM", ROOT / "build" / "bin" / "kvtrie"))
STATES = ROOT / "tests" / "states"
CURRENT_SERVER = os.environ.get("KVTRIE_CURRENT_SERVER")
SMALL_SERVER = ["-c", "2048", "-t", "1", "--no-warmup", "--offline"]
STRESS = "KVTRIE_STRESS" in os.environ
WORDS = "the tide rose and fell over a grey stone wall while gulls called out to sea"


def run(*words, status=0, **options):
    options.setdefault("stdout", subprocess.PIPE)
    result = subprocess.run(
        [PROGRAM, *map(str, words)], stderr=subprocess.PIPE, timeout=900, **options
    )
    result.errors = result.stderr.decode()
    assert result.returncode == status, result.errors
    return result


def start(*words):
    return subprocess.Popen([PROGRAM, *map(str, words), "--quiet"], stderr=subprocess.PIPE)


def ask(*words, status=0):
    return json.loads(run(*words, "--json", status=status).stdout)


def refused(*words, status, **options):
    """The command's one line of error."""
    lines = run(*words, status=status, **options).errors.splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_example(word, **names):
    """Runs the Python examples of the manual that have the word, and returns their names."""
    pages = [ROOT / "docs" / f"{name}.md" for name in ("transformers", "mlx", "python")]
    examples = [code for page in pages for code in code_blocks(page, "python") if word in code]
    assert examples
    exec("\n".join(examples), names)
    return names


def unpacked(archive, name):
    return run("unpack", archive, name, "-o", "-").stdout


def names(archive):
    return [session["name"] for session in ask("list", archive)["sessions"]]


def slot(tokens, seed=0, layers=2, width=64):
    """A version 2 slot file. Those of one seed are prefixes of one another."""
    parts = [struct.pack("<4sII", b"qsgg", 2, tokens)]
    parts.append(np.random.default_rng(seed).integers(0, 250, tokens).astype("<i4").tobytes())
    parts.append(struct.pack("<II", 1, tokens))
    if tokens:
        cells = np.stack([np.arange(tokens), np.ones(tokens), np.zeros(tokens)], axis=1)
        parts += [cells.astype("<i4").tobytes(), struct.pack("<II", 0, layers)]
        for plane in range(2 * layers):
            rows = np.random.default_rng([seed, plane]).standard_normal((tokens, width), np.float32)
            parts += [struct.pack("<iQ", 1, 2 * width), rows.astype("<f2").tobytes()]
    return b"".join(parts)


def kv(tokens, seed=0, layers=3, heads=2, channels=32, dtype=np.float16):
    """K and V of heads x tokens x channels. Those of one seed are prefixes of one another."""

    def plane(number):
        rows = np.random.default_rng([seed, number]).standard_normal((tokens, heads, channels))
        return np.ascontiguousarray(rows.transpose(1, 0, 2)).astype(dtype)

    return [(plane(2 * layer), plane(2 * layer + 1)) for layer in range(layers)]


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def prose(seed, characters):
    """The tiny models' tokens are bytes."""
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), characters))[:characters]


def cache(model, name, seed, *flags, characters=600):
    Path("made.kvt").unlink(missing_ok=True)
    text = prose(seed, characters)
    run("capture", "made.kvt", "--model", model, "--name", name, "--prompt", text, *flags)
    return write(name, unpacked("made.kvt", name))


def write_adapter(path, seed):
    rng = np.random.default_rng(seed)
    settings = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    tensors = {
        "blk.0.attn_v.weight.lora_a": rng.standard_normal((4, 256), np.float32),
        "blk.0.attn_v.weight.lora_b": rng.standard_normal((128, 4), np.float32),
    }
    tiny_gguf.write(path, [tiny_gguf.record(*item) for item in settings.items()], tensors)


def flip(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
    Path(path).write_bytes(content)


def tokens_of(path):
    content = Path(path).read_bytes()
    return np.frombuffer(content, "<i4", struct.unpack_from("<I", content, 8)[0], 12).tolist()


class Server:
    """A llama-server, or a proxy for one, on the loopback address."""

    def __init__(self, port, key=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(self, route, body=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self.url + route, data, self.headers)
        with self.opener.open(request, timeout=120) as reply:
            return reply.read().decode(errors="replace")

    def call(self, route, body=None):
        return json.loads(self.fetch(route, body))

    def complete(self, prompt, count, **more):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
        return self.call("/completion", body | {"ignore_eos": True} | more)

    def tokenize(self, text, at_start=False):
        return self.call("/tokenize", {"content": text, "add_special": at_start})["tokens"]

    def save(self, name):
        assert self.call("/slots/0?action=save", {"filename": name})["n_written"] > 0

    def restore(self, name):
        return self.call("/slots/0?action=restore", {"filename": name})["n_restored"]

    def is_healthy(self):
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            return self.call("/health")
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        assert process is None or process.poll() is None, "the process has ended"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def stock_server(model, folder, *flags, program="llama-server", port=None):
    """With its default slots and checkpoints."""
    Path(folder).mkdir(exist_ok=True)
    server = Server(port or free_port())
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", server.port, *SMALL_SERVER]
    command += ["--slot-save-path", folder, *flags]
    with open(Path(folder).parent / "server.log", "a") as log:
        server.process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
    try:
        wait_until(server.is_healthy, server.process)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def llama_server(model, folder, *flags, **options):
    return stock_server(model, folder, "-np", "1", "--ctx-checkpoints", "0", *flags, **options)
