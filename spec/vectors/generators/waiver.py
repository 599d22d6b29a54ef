"""Makes the reference decoder overlook one rule."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from reference.rules import Rule, require


@contextmanager
def waived(rule: Rule) -> Iterator[None]:
    def lenient(holds: bool, at_stake: Rule) -> None:
        require(holds or at_stake is rule, at_stake)

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("reference.") and hasattr(module, "require"):
                patches.enter_context(patch.object(module, "require", lenient))
        yield
