"""Exit with 0 if the model hub can be reached, so that a machine with no network does not wait."""

import os
import sys
import urllib.error
import urllib.request


def hub_answers() -> bool:
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() not in ("", "0", "false", "off", "no"):
        return False
    try:
        urllib.request.urlopen(os.environ.get("HF_ENDPOINT", "https://huggingface.co"), timeout=10)
    except urllib.error.HTTPError:
        return True  # a mirror may serve models and no front page
    except OSError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(0 if hub_answers() else 1)
