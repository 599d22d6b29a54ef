"""Which prefixes a cache of limited size should keep: by use, or by the model's prior."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from setting import Setting
from timing import ask

ORDERS = 200
AT_ONCE = 4  # conversations
CAPS = (0.15, 0.3, 0.45)  # of all the tokens that the trie has

Edge = dict[str, Any]
Route = list[int]  # the edges from the root to a save


@dataclass
class Cache:
    edges: Sequence[Edge]
    held: set[int] = field(default_factory=set)
    last_use: dict[int, int] = field(default_factory=dict)
    uses: Counter[int] = field(default_factory=Counter)

    def tokens(self, edges: set[int]) -> int:
        return sum(self.edges[edge]["tokens"] for edge in edges)


# The leaf with the lowest value goes first.
Policy = Callable[[Cache, int], Any]
POLICIES: dict[str, Policy] = {
    "LRU": lambda cache, edge: cache.last_use[edge],
    "LFU": lambda cache, edge: (cache.uses[edge], cache.last_use[edge]),
    "the model's prior": lambda cache, edge: -cache.edges[edge]["prefix_bits"],
}


def conversations_of(edges: Sequence[Edge]) -> list[list[Route]]:
    routes: list[Route] = []
    saves: dict[str, Route] = {}
    for index, edge in enumerate(edges):
        routes.append([*([] if edge["parent"] is None else routes[edge["parent"]]), index])
        saves |= {name: routes[-1] for name in edge["sessions"]}
    numbers = sorted({name.split("-")[0] for name in saves})
    return [[saves[name] for name in sorted(saves) if name.startswith(f"{n}-")] for n in numbers]


def requests(conversations: Sequence[list[Route]], rng: random.Random) -> Iterator[Route]:
    waiting = [list(turns) for turns in rng.sample(conversations, len(conversations))]
    while waiting:
        turns = rng.choice(waiting[:AT_ONCE])
        yield turns.pop(0)
        waiting = [turns for turns in waiting if turns]


def hits(edges: Sequence[Edge], order: Sequence[Route], policy: Policy, cap: float) -> list[int]:
    cache, found = Cache(edges), []
    for now, route in enumerate(order):
        found.append(cache.tokens(cache.held & set(route)))
        cache.held.update(route)
        cache.uses.update(route)
        cache.last_use |= dict.fromkeys(route, now)
        while cache.tokens(cache.held) > cap:
            leaves = cache.held - {edges[edge]["parent"] for edge in cache.held}
            cache.held.remove(min(leaves, key=lambda edge: policy(cache, edge)))
    return found


def run(setting: Setting) -> None:
    totals = ask(
        "inspect", setting.workloads.agent_archive(setting.models[0], setting.conversations)
    )
    edges, rng = totals["trie"], random.Random(1)
    orders = [list(requests(conversations_of(edges), rng)) for _ in range(ORDERS)]
    asked = [[sum(edges[edge]["tokens"] for edge in route) for route in order] for order in orders]
    young = len(orders[0]) // 4

    def rates(policy: Policy, share: float) -> str:
        found = [hits(edges, order, policy, share * totals["stored_tokens"]) for order in orders]
        early, whole = (
            sum(sum(one[:end]) for one in found) / sum(sum(one[:end]) for one in asked)
            for end in (young, None)
        )
        return f"{whole:.1%} ({early:.1%})"

    rows = [["", *(f"room for {share:.0%}" for share in CAPS)]]
    rows += [[name, *(rates(policy, share) for share in CAPS)] for name, policy in POLICIES.items()]
    setting.report.table(
        f"The agent's {totals['session_count']} saves have {totals['tokens']:,} tokens, and the"
        f" trie {totals['stored_tokens']:,}. These are the tokens found, of those asked for, and in"
        f" brackets in the first {young} requests. With no cap it is {rates(POLICIES['LRU'], 1)}.",
        rows,
    )
