"""Every command line that release 1.0 parsed is still parsed.

A command parses all its flags and checks their values before it acts on --help. So adding --help
shows whether a command line is accepted, without running the command.
"""

import itertools
import subprocess

import pytest
from harness import PROGRAM, run

# In these tables a key has a flag's spellings. Its value is SWITCH if the flag takes no value.
# Otherwise it lists all the words of a choice, numbers across its range, or examples of free text.
SWITCH = ()
PATH = ("some/path",)
TEXT = ("some text", "-begins-with-a-dash")
SIZE = ("1000000", "500K", "500MB", "20G", "20GiB", "1.5g", "1T")
ON_OFF = ("on", "off")
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")

COMMON = {
    "--json": SWITCH,
    "--quiet -q": SWITCH,
    "--threads -t": ("1", "256"),
    "--max-session-size": SIZE,
}
IDENTITY = {
    "--model -m": PATH,
    "--lora": PATH,
    "--lora-scaled": ("adapter.gguf:0.5", "a:b.gguf:-1"),
    "--rope-scaling": ("none", "linear", "yarn"),
    "--rope-scale": ("1e-6", "1e6"),
    "--rope-freq-base": ("-1", "1e11"),
    "--rope-freq-scale": ("-1", "0.5"),
    "--yarn-orig-ctx": ("0", "1000000000"),
    "--yarn-ext-factor": ("-1", "0.5"),
    "--yarn-attn-factor": ("-1", "0.5"),
    "--yarn-beta-fast": ("-1", "32.5"),
    "--yarn-beta-slow": ("-1", "0.5"),
    "--rotation": ON_OFF,
    "--kv-heads": ("1", "65536"),
    "--any-shape": SWITCH,
}
ENGINE = IDENTITY | {
    "--ctx-size -c": ("1", "16777216"),
    "--batch-size -b": ("2", "1048576"),
    "--ubatch-size -ub": ("1", "1048576"),
    "--cache-type-k -ctk": CACHE_TYPES,
    "--cache-type-v -ctv": CACHE_TYPES,
    "--flash-attn -fa": ("on", "off", "auto"),
    "--swa-full": SWITCH,
    "--gpu-layers -ngl": ("-1", "1048576"),
    "--verbose -v": SWITCH,
}
CODING = {
    "--codec": ("exact", "lossy", "model", "tokens"),
    "--quality": ("high", "medium", "low"),
    "--max-kl": ("0.0001", "1"),
    "--profile": PATH,
    "--level": ("1", "9"),
}
META = {"--meta": ("key=value", "key=")}
TRUST = {"--trust": ("computed", "imported", "lossy", "any")}
PROMPT = {"--prompt -p": TEXT, "--file -f": ("some/path", "-")}
OUTPUT = {"--output -o": PATH, "--force -f": SWITCH}
STORING = CODING | META | {"--replace": SWITCH}
PREFILLING = ENGINE | STORING | PROMPT | TRUST | {"--no-surprisal": SWITCH}

PACK = {
    "--name": TEXT,
    "--tokens": PATH,
    "--manifest": PATH,
    "--remove-source": SWITCH,
    "--no-measure": SWITCH,
}
UNPACK = {
    "--prefix": ("1", "16777216"),
    "--as": ("safetensors", "hdf5", "ggsq2", "ggsq3", "ggsq4"),
    "--streams": ("1", "1024"),
    "--transpose-v": ON_OFF,
    "--for": PATH,
}
RESUME = {
    "--n-predict -n": ("-1", "16777216"),
    "--chat": SWITCH,
    "--save": TEXT,
    "--temp": ("-1", "0.8", "100"),
    "--seed -s": ("-1", "0", "4294967295"),
    "--top-k": ("0", "2147483647"),
    "--top-p": ("0", "0.95", "1"),
    "--min-p": ("0", "0.05", "1"),
    "--repeat-penalty": ("0.01", "100"),
    "--repeat-last-n": ("0", "1048576"),
    "--ignore-eos": SWITCH,
}
SERVE = {
    "--upstream": ("http://127.0.0.1:8081",),
    "--slot-dir": PATH,
    "--server": PATH,
    "--host": ("127.0.0.1",),
    "--port": ("0", "65535"),
    "--save-idle": ("0", "0.5", "1e9"),
    "--max-size": SIZE,
}
COMMANDS = {
    "pack": PACK | STORING | IDENTITY,
    "unpack": UNPACK | OUTPUT | ENGINE,
    "list": {},
    "label": {"--surprisal": SWITCH} | META | ENGINE,
    "inspect": {"--all": SWITCH, "--html": PATH, "--force -f": SWITCH, "--nearest": TEXT},
    "verify": {"--quick": SWITCH, "--against": PATH} | PROMPT | ENGINE,
    "capture": {"--name": TEXT} | PREFILLING,
    "resume": RESUME | PREFILLING,
    "serve": SERVE | TRUST | META | CODING | IDENTITY,
    "train": {"--max-tokens": ("1", "1073741824"), "--codec": ("exact", "lossy")} | OUTPUT | ENGINE,
    "remove": {},
    "copy": OUTPUT | IDENTITY,
    "compact": {"--max-size": SIZE, "--pin": TEXT, "--dry-run": SWITCH} | CODING | IDENTITY,
    "repair": OUTPUT | IDENTITY,
    "completion": {},
}
REPEATABLE = ("--lora", "--lora-scaled", "--meta", "--pin")


def is_parsed(command, *words):
    result = subprocess.run([PROGRAM, command, *words], capture_output=True, timeout=60)
    assert result.returncode in (0, 2), result.stderr
    return result.returncode == 0


def forms_of(spellings, values):
    """Lists each way to write a flag that takes a value."""
    long, *short = spellings.split()
    forms = [[long, value] for value in values]
    forms += [[alias, values[0]] for alias in short]
    forms += [[alias + values[0]] for alias in short if len(alias) == 2]
    forms.append([f"{long}={values[0]}"])
    if long in REPEATABLE:
        forms.append([long, values[0], long, values[-1]])
    return forms


def test_help_does_not_hide_a_bad_command_line():
    """Without this, the tests below could pass whatever the flags were."""
    assert not is_parsed("pack", "--no-such-flag", "--help")
    assert not is_parsed("pack", "--codec", "no-such-word", "--help")
    assert not is_parsed("pack", "--level", "no-number", "--help")
    assert not is_parsed("pack", "--json=value", "--help")
    assert not is_parsed("pack", "--name", "--help")


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_take_their_values(command):
    flags = COMMON | COMMANDS[command]
    forms = [forms_of(spellings, values) for spellings, values in flags.items() if values]
    refused = []
    # One run tries a form of every flag. Flags may exclude each other, so only a form that is
    # also refused alone is a failure.
    for batch in itertools.zip_longest(*forms, fillvalue=()):
        if not is_parsed(command, *itertools.chain(*batch), "--help"):
            refused += [form for form in batch if not is_parsed(command, *form, "--help")]
    assert not refused


@pytest.mark.parametrize("command", COMMANDS)
def test_switches_take_no_value(command):
    """A flag that took a value would swallow --help, and the command would lack its operands."""
    flags = COMMON | COMMANDS[command]
    switches = " ".join(spellings for spellings, values in flags.items() if not values).split()
    assert not [switch for switch in switches if not is_parsed(command, switch, "--help")]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_a_version(command):
    for words in [command, "-h"], ["help", command], [command, "--version"]:
        assert run(*words).stdout


@pytest.mark.parametrize("word", ["--help", "-h", "help", "--version"])
def test_the_program_has_help_and_a_version(word):
    assert run(word).stdout


@pytest.mark.parametrize(
    "words", ["--json", "--quiet", "-q", "--threads 1", "-t 1", "--max-session-size 1G"]
)
def test_common_flags_may_come_before_the_command(words):
    assert run(*words.split(), "completion", "bash").stdout


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_knows_the_shell(shell):
    assert run("completion", shell).stdout
