"""Fetch a small trained model by name, and leave it as a GGUF that agrees with transformers."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from convert import convert
from huggingface_hub import hf_hub_download, list_repo_files
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
CHECK_TEXT = "In 1851 the keeper of the lighthouse wrote: 'Wind from the north-west, 40 knots, and"
# f16 weights and an f16 cache move logits by about 0.1% of their spread; a wrong layout, by 50%.
MAX_RELATIVE_ERROR = 0.02


def check_logits(folder: Path, model: Path, llama_debug: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        command = [str(llama_debug), "-m", str(model), "-p", CHECK_TEXT, "--save-logits"]
        subprocess.run([*command, "--logits-output-dir", out], check=True, capture_output=True)
        tokens = np.fromfile(Path(out, f"llamacpp-{model.stem}-tokens.bin"), np.int32).tolist()
        logits = np.fromfile(Path(out, f"llamacpp-{model.stem}.bin"), np.float32)
    if tokens != AutoTokenizer.from_pretrained(folder)(CHECK_TEXT)["input_ids"]:
        raise ValueError("llama.cpp and transformers tokenize differently")
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0, -1].numpy()
    error = float(np.std(logits - expected) / np.std(expected))
    if not error < MAX_RELATIVE_ERROR or logits.argmax() != expected.argmax():
        raise ValueError(f"the logits differ from those of transformers by {error:.1%}")
    print(f"The converted model's logits are within {error:.2%} of those of transformers.")


def fetch(name: str, target: Path, llama_debug: Path) -> None:
    files = list_repo_files(name)
    ready = [file for file in files if file.lower().endswith("f16.gguf")]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        model = Path(scratch, "model.gguf")
        if ready:
            shutil.copyfile(hf_hub_download(name, ready[0]), model)
        else:
            for file in files:
                if "/" not in file and file.endswith((".json", ".txt", "model.safetensors")):
                    folder = Path(hf_hub_download(name, file)).parent
            convert(folder, name.split("/")[1], model)
            check_logits(folder, model, llama_debug)
        model.rename(target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--llama-debug", type=Path, required=True)
    parser.add_argument("--name", help="a model other than the demo's")
    args = parser.parse_args()
    logging.disable_progress_bar()
    args.target.parent.mkdir(parents=True, exist_ok=True)
    for name in [args.name] if args.name else MODELS:
        print(f"Fetching {name}", flush=True)
        try:
            fetch(name, args.target, args.llama_debug)
        except Exception as error:  # the hub's client raises many unrelated types
            print(
                f"{name} is not to be had: {str(error).splitlines()[0]}",
                file=sys.stderr,
            )
        else:
            return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
