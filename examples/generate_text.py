"""Continue a text with a language model exported by tilescout, taking the likeliest token each time.

    pip install ".[examples]"
    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx
    tilescout export smollm2.onnx --state auto --shape batch_size=1 --shape sequence_length=1..256 \\
        --shape past_sequence_length=0..2047 --shape total_sequence_length=1..2048
    python examples/generate_text.py smollm2.tsk "The capital of France is"

This script needs the .tsk file and a tokenizer: no compiler, no ONNX and no PyTorch.
"""

import argparse
import itertools
import sys
import time

import numpy as np

import tilescout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDS = ("<|im_end|>", "<|endoftext|>")


def generate(model, prompt):
    """The tokens that follow the prompt's, for as long as they are asked for."""
    # The session holds the cache of keys and values, so each call takes only the tokens that are new.
    session, waiting, seen = model.session(), list(prompt), 0
    (_, length), _ = model.inputs["input_ids"]
    _, longest = model.ranges.get(length, (length, length))
    while True:
        new, waiting = waiting[:longest], waiting[longest:]
        inputs = {
            "input_ids": np.array([new]),
            "position_ids": np.arange(seen, seen + len(new))[None],
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
        }
        logits = session(**{name: inputs[name] for name in model.inputs})["logits"]
        seen += len(new)
        if not waiting:
            waiting = [int(logits[0, -1].argmax())]
            yield waiting[0]


def read_tokenizer(path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path or hf_hub_download(MODEL, "tokenizer.json"))
    # From version 1.0, encoding is done by a compiled form.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL.tsk")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--tokenizer", metavar="tokenizer.json", help=f"default: download that of {MODEL}")
    options = parser.parse_args()
    # TVM's runtime would import PyTorch if it is installed, which costs seconds and 190 MB.
    sys.modules.setdefault("torch", None)
    from tilescout.deploy import load

    tokenizer, tokens = read_tokenizer(options.tokenizer), []
    ends = {tuple(tokenizer.encode(text).ids) for text in ENDS}
    if not (prompt := list(tokenizer.encode(options.prompt).ids)):
        parser.error("the prompt is empty")
    try:
        model, start = load(options.model), time.perf_counter()
        for token in itertools.islice(generate(model, prompt), max(options.tokens, 0)):
            if (token,) in ends:
                break
            tokens.append(token)
    except tilescout.Error as error:
        print(tokenizer.decode(prompt + tokens))
        sys.exit(f"error: {error}")
    print(tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens in {time.perf_counter() - start:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
