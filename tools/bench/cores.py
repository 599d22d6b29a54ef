"""A small model gains little from a second core, so independent columns get one each."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_core(work: Callable[[Item], Result], item: Item, core: int) -> Result:
    os.sched_setaffinity(0, {core})
    os.environ["LLAMA_ARG_THREADS"] = "1"
    return work(item)


def each_on_a_core(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(len(items), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(on_core, itertools.repeat(work), items, cores))
