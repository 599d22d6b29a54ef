"""`kvtrie serve` in daily use: models that are swapped, and an archive of many conversations."""

import chat_listing
import model_swaps
from setting import Setting


def run(setting: Setting) -> None:
    model_swaps.run(setting)
    chat_listing.run(setting)
