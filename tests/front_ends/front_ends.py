"""The commands, the C++ API and the Python package, each behind the same methods."""

import json
import subprocess

import kvtrie
from harness import PROGRAM

ERRORS = [
    kvtrie.ArchiveIOError,
    kvtrie.InvalidArgumentError,
    kvtrie.CorruptError,
    kvtrie.UnsupportedError,
    kvtrie.ModelMismatchError,
]


class RefusedError(Exception):
    """`status` is the exit status that the commands give for this kind of error."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def output_of(*words, allowed=(0,)):
    result = subprocess.run([*map(str, words)], capture_output=True, text=True)
    if result.returncode not in allowed:
        raise RefusedError(result.returncode, result.stderr)
    return result.stdout


class Commands:
    def __init__(self, path):
        self.path = path

    def ask(self, command, *words, model=None, **options):
        flags = ["--model", model] if model else []
        return json.loads(
            output_of(PROGRAM, command, self.path, *words, *flags, "--json", **options)
        )

    def add(self, name, file, model=None):
        self.ask("pack", file, "--name", name, model=model)

    def label(self, name, origin):
        self.ask("label", name, "--origin", origin, "--meta", "by=test")

    def restore(self, text, tokens, trust, model):
        got = self.ask("resume", "--prompt", text, "--trust", trust, "-n", 0, model=model)
        return (got["restored_from"], got["restored_tokens"]) if got["restored_from"] else None

    def evict(self, max_bytes, *pins):
        flags = [word for pin in pins for word in ("--pin", pin)]
        return self.ask("compact", "--max-size", max_bytes, *flags)["evicted"]

    def remove(self, *names):
        self.ask("remove", *names)

    def verify(self):
        return self.ask("verify", allowed=(0, 3))["damaged"]

    def copy(self, path, *names):
        self.ask("copy", *names, "-o", path)

    def copy_into(self, path, *names):
        self.ask("copy", *names, "--into", path)

    def repair(self, path):
        return self.ask("repair", "-o", path)["damaged"]

    def convert(self, name, path, format, prefix, model=None):
        self.ask("unpack", name, "-o", path, "--as", format, "--prefix", prefix, model=model)

    def inspect(self):
        keys = ["name", "origin", "uses", "stored_bytes", "own_bytes", "stored_s"]
        return [[str(one[key]) for key in keys] for one in self.ask("inspect")["sessions"]]


class Cpp:
    def __init__(self, path):
        self.path = path

    def call(self, verb, *words, model=None):
        driver = PROGRAM.with_name("kvtrie_api_driver")
        return output_of(driver, self.path, model or "", verb, *words).splitlines()

    def __getattr__(self, verb):
        return lambda *words, model=None: self.call(verb, *words, model=model)

    def restore(self, text, tokens, trust, model):
        found = self.call("restore", trust, "restored.bin", *tokens, model=model)
        return (found[0], int(found[1])) if found else None

    def inspect(self):
        return [line.split() for line in self.call("inspect")]


class Python:
    def __init__(self, path):
        self.path = path

    def call(self, method, *words, **options):
        try:
            return getattr(self.archive, method)(*words, **options)
        except kvtrie.Error as error:
            raise RefusedError(ERRORS.index(type(error)) + 1, str(error)) from error

    @property
    def archive(self):
        if "opened" not in vars(self):
            self.opened = kvtrie.open(self.path)
        return self.opened

    def add(self, name, file, model=None):
        self.call("add", name, file, model=model)

    def label(self, name, origin):
        self.call("label", name, origin=origin, labels={"by": "test"})

    def restore(self, text, tokens, trust, model):
        found = self.call("find_prefix", tokens, model=model, trust=trust)
        if found:
            self.call("read", found.name, tokens=range(found.tokens), model=model)
        return (found.name, found.tokens) if found else None

    def evict(self, max_bytes, *pins):
        return self.call("compact", max_bytes=max_bytes, pins=pins).evicted

    def remove(self, *names):
        self.call("remove", *names)

    def verify(self):
        return self.call("verify")

    def copy(self, path, *names):
        self.call("copy", path, names or None)

    def copy_into(self, path, *names):
        self.call("copy_into", path, names or None)

    def repair(self, path):
        return self.call("repair", path).lost

    def convert(self, name, path, format, prefix, model=None):
        self.call("convert", name, path, format=format, prefix=prefix, model=model)

    def inspect(self):
        keys = ["name", "origin", "uses", "stored_bytes", "own_bytes", "stored_s"]
        return [[str(getattr(one, key)) for key in keys] for one in self.call("inspect").sessions]


FRONT_ENDS = [Commands, Cpp, Python]
