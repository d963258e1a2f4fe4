"""Times a language model on Stridewise and on transformers, in turn, in one process."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

import stridewise as sw
from stridewise.bench.timing import describe_machine

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from checkpoint import Weights, fetch, read_json
from generate import DEFAULT_MODEL, SMALL_FILES, timed
from llama import Model, generate
from llama_config import parse_config


def generate_with_transformers(model: Any, prompt: list[int], limit: int) -> Iterator[int]:
    """A bare greedy loop, which is quicker than its `generate`."""
    tokens, cache = torch.tensor([prompt], device=model.device), None
    for _ in range(limit):
        with torch.inference_mode():
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
        yield int(tokens)


def rates(tokens: Iterator[int], prompt_length: int) -> tuple[float, float]:
    seconds: list[float] = []
    list(timed(tokens, seconds))
    return prompt_length / seconds[0], (len(seconds) - 1) / sum(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--tokens", type=int, default=33)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=sw.get_num_threads())
    parser.add_argument("--device", choices=sw.devices(), default="cpu")
    arguments = parser.parse_args()
    sw.set_num_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()

    folder = fetch(arguments.model, [*SMALL_FILES, "model*.safetensors"])
    config = parse_config(read_json(folder / "config.json"))
    ours = Model(config, Weights(folder), arguments.dtype, arguments.device)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=arguments.dtype)
    # PyTorch has no OpenCL, and not every build has CUDA. It then stays on the CPU.
    if arguments.device.startswith("cuda") and torch.cuda.is_available():
        theirs.to(arguments.device)
    print(f"{arguments.model} in {arguments.dtype}; {describe_machine(arguments.device)}")
    print(
        f"transformers {transformers.__version__}, PyTorch {torch.__version__} on {theirs.device}; "
        "median tok/s"
    )
    for length in arguments.prompt_tokens:
        prompt = Random(0).choices(range(config.vocabulary), k=length)
        samples = [
            rates(generate(ours, prompt, arguments.tokens), length)
            + rates(generate_with_transformers(theirs, prompt, arguments.tokens), length)
            for _ in range(arguments.rounds + 1)
        ]
        medians = [statistics.median(column) for column in zip(*samples[1:], strict=True)]
        for phase, mine, other in zip(("prefill", "decode"), medians[:2], medians[2:], strict=True):
            print(
                f"prompt of {length:4}: {phase:8} Stridewise {mine:7.1f}, "
                f"transformers {other:7.1f}, {mine / other:.2f}x"
            )


if __name__ == "__main__":
    main()
