"""What is reused when three models take turns, behind a router or under a launcher."""

import contextlib
import itertools
import os
import random
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llama_tools import free_port, quantised, stock_server
from serve_rig import Running, TinyRig, tiny_rig
from serving import common_length, tokens_of
from setting import Setting
from swap_clients import Client, Messages, Reply, ask_anthropic, ask_openai
from swap_reference import Expected, expect
from timing import KVTRIE, Word, ask
from workloads import Model

SYSTEM_CHARACTERS, TURN_CHARACTERS = 500, 300  # about 120 tokens, and 70
REQUESTS_BETWEEN_RESTARTS = 5
IDLE_SECONDS = 2.5  # before a SIGKILL; the stand-in saves a slot after 1
SERVER_FLAGS: list[Word] = ["--offline", "-c", 2048, "-t", 1]


@dataclass
class Request:
    model: Model
    client: Client
    messages: Messages
    expected: Expected

    def send(self, server: Running) -> Reply:
        return self.client(server.port, self.model.path.stem, self.messages)


@dataclass
class Script:
    """The requests of every set-up, and a stock server for each model that judges the replies."""

    ports: dict[Model, int]
    requests: list[Request] = field(default_factory=list)
    # How far a model's own log-probabilities move between a warm slot and an empty one.
    noise: dict[Model, float] = field(default_factory=lambda: defaultdict(float))

    def converse(self, model: Model, client: Client, system: str, said: list[str]) -> list[Request]:
        """The history has the expected replies, as a client sends back what it got."""
        port, requests = self.ports[model], []
        messages = [{"role": "system", "content": system}]
        for text in said:
            messages = [*messages, {"role": "user", "content": text}]
            warm, cold = (expect(port, messages, cache_prompt) for cache_prompt in (True, False))
            self.noise[model] = max(self.noise[model], cold.distance(warm))
            requests.append(Request(model, client, messages, cold))
            messages = [*messages, {"role": "assistant", "content": cold.text}]
        return requests

    def write(self, setting: Setting) -> None:
        """Each round has a turn of every conversation, in a random order."""
        system = setting.workloads.conversations(1)[0][0]["content"][:SYSTEM_CHARACTERS]
        text = " ".join(setting.workloads.text("lcet10.txt")[20000:].split())
        turns = ("Summarise: " + "".join(part) for part in itertools.batched(text, TURN_CHARACTERS))
        talks = [
            self.converse(model, client, system, [*itertools.islice(turns, setting.swapped_turns)])
            for model in self.ports
            for client in (ask_openai, ask_anthropic)
        ]
        order = random.Random(1)
        for row in zip(*talks, strict=True):
            self.requests += order.sample(row, len(row))

    def ideal_reuse(self, replies: list[Reply]) -> int:
        seen: dict[Model, list[list[int]]] = defaultdict(list)
        ideal = 0
        for request, reply in zip(self.requests, replies, strict=True):
            port, earlier = self.ports[request.model], seen[request.model]
            prompt = tokens_of(port, request.messages)
            if len(prompt) != reply.prompt_tokens:
                raise RuntimeError(f"{len(prompt)} tokens became {reply.prompt_tokens}")
            ideal += max((common_length(prompt[:-1], tokens) for tokens in earlier), default=0)
            earlier.append(tokens_of(port, request.messages, reply.text))
        return ideal

    def cells(self, replies: Iterable[Reply]) -> dict[str, str]:
        got = list(replies)
        ideal, reused = self.ideal_reuse(got), sum(reply.reused for reply in got)
        leads = [
            (request.expected.lead_over(reply.text), self.noise[request.model])
            for request, reply in zip(self.requests, got, strict=True)
            if reply.text != request.expected.text
        ]
        return {
            "ideal, tokens": f"{ideal:,}",
            "reused": f"{reused:,}",
            "**share**": f"{reused / ideal:.1%}",
            "replies that differ": str(len(leads)),
            "largest lead there, nats": f"{max(leads)[0]:.2f}" if leads else "",
            # Noise can raise one token as it lowers the other.
            "**beyond the noise**": str(sum(lead > 2 * noise for lead, noise in leads)),
        }


@dataclass
class Swapper:
    rig: TinyRig
    requests: list[Request]
    server: str

    @contextlib.contextmanager
    def new_archive(self) -> Iterator[None]:
        self.rig.archive.unlink(missing_ok=True)
        yield
        ask("verify", self.rig.archive)

    def routed(self, *wrapper: Word) -> Iterator[Reply]:
        folder = self.rig.folder / "models"
        folder.mkdir(exist_ok=True)
        for path in {request.model.path for request in self.requests}:
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(path.resolve())
        words: list[Word] = [*wrapper, self.server, "--models-dir", folder, "--models-max", 1]
        for batch in itertools.batched(self.requests, REQUESTS_BETWEEN_RESTARTS):
            port = free_port()
            with self.rig.running([*words, "--port", port, *SERVER_FLAGS], port) as router:
                yield from (request.send(router) for request in batch)
                if wrapper:
                    require_no_warning(router)

    def launched(self, *program: Word, is_killed: bool = False) -> Iterator[Reply]:
        """A server is started for each swap, and gets SIGTERM unless it `is_killed`."""
        for model, batch in itertools.groupby(self.requests, lambda request: request.model):
            port = free_port()
            words: list[Word] = [*program, "--model", model.path, "--port", port]
            with self.rig.running([*words, "--host", "127.0.0.1", *SERVER_FLAGS], port) as server:
                yield from (request.send(server) for request in batch)
                if is_killed:
                    time.sleep(IDLE_SECONDS)
                if program != (self.server,):
                    require_no_warning(server)
                if is_killed:
                    os.kill(server.pid, signal.SIGKILL)

    def stand_in(self) -> list[Word]:
        link = self.rig.folder / "llama-server"
        link.symlink_to(KVTRIE.resolve())
        return ["env", f"KVTRIE_ARCHIVE={self.rig.archive}", f"KVTRIE_SERVER={self.server}", link]

    def set_ups(self) -> Iterator[tuple[str, Iterator[Reply]]]:
        """Each one's replies must be taken before the next is asked for."""
        stand_in = self.stand_in()
        yield "the router alone", self.routed()
        with self.new_archive():
            yield "the router in `serve`", self.routed(KVTRIE, "serve", self.rig.archive, "--")
        yield "a launcher, the server alone", self.launched(self.server)
        with self.new_archive():
            yield "a launcher, the stand-in, SIGTERM", self.launched(*stand_in)
        with self.new_archive():
            yield "a launcher, the stand-in, SIGKILL", self.launched(*stand_in, is_killed=True)


def require_no_warning(proxy: Running) -> None:
    if proxy.counter("warnings"):
        raise RuntimeError(proxy.log.read_text())


def run(setting: Setting) -> None:
    small, program = setting.models[0], os.environ["KVTRIE_CURRENT_SERVER"]
    models = [quantised(small, "Q4_K_M"), quantised(small, "Q8_0")]
    models.append(quantised(setting.smollm2("360M"), "Q4_K_M"))
    with tiny_rig() as rig, contextlib.ExitStack() as servers:
        judges = (stock_server(m, rig.folder, *SERVER_FLAGS, program=program) for m in models)
        script = Script(dict(zip(models, map(servers.enter_context, judges), strict=True)))
        script.write(setting)
        rows = {}
        for name, replies in Swapper(rig, script.requests, program).set_ups():
            rows[name] = script.cells(replies)
            print(name, rows[name], flush=True)
    loads = len(list(itertools.groupby(request.model for request in script.requests)))
    noises = ", ".join(f"{model.name} ({script.noise[model]:.2f})" for model in models)
    setting.report.table(
        f"{len(script.requests)} requests, with {loads - 1} swaps between three models. Each has"
        f" its noise in nats: {noises}.",
        [["", *rows[name]], *([title, *cells.values()] for title, cells in rows.items())],
    )
