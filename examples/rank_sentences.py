"""Rank sentences by their similarity to a query, with all-MiniLM-L6-v2 exported by tilescout.

    pip install ".[examples]"
    tilescout export "$(hf download -q Xenova/all-MiniLM-L6-v2 onnx/model.onnx)" -o minilm.tsk \\
        --shape batch_size=1..8 --shape sequence_length=1..512
    python examples/rank_sentences.py minilm.tsk "How do I make my code faster?" [SENTENCE ...]

This script needs the .tsk file and a tokenizer: no compiler, no ONNX and no PyTorch.
"""

import argparse
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilescout

SENTENCES = (
    "The cat is asleep on the windowsill.",
    "Profile the program before you optimise it.",
    "Simmer the onions until they are golden.",
    "Blocking a loop for the cache can double its speed.",
    "The train to the coast leaves at nine.",
)


def embed(model, tokenizer, sentences):
    """A unit vector for each sentence: the mean of its tokens' states, as the model was trained to give."""
    shape, _ = model.inputs["input_ids"]
    # A size is a number, or the name of a dimension that has a range.
    (least_rows, batch), (shortest, longest) = (model.ranges.get(size, (size, size)) for size in shape)
    vectors = []
    for start in range(0, len(sentences), batch):
        group = []
        for encoding in map(tokenizer.encode, sentences[start : start + batch]):
            tokens = [token for token, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]
            group.append([*tokens[:-1][: longest - 1], tokens[-1]])
        ids, mask = np.zeros((2, max(least_rows, len(group)), max(shortest, *map(len, group))), np.int64)
        for row, tokens in enumerate(group):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))["last_hidden_state"]
        vectors.extend((states * mask[..., None]).sum(axis=1)[: len(group)])
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL.tsk")
    parser.add_argument("query", nargs="?", default="How do I make my code faster?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--tokenizer", metavar="tokenizer.json", help="default: download it")
    options = parser.parse_args()
    # TVM's runtime would import PyTorch if it is installed, which costs seconds and 190 MB.
    sys.modules.setdefault("torch", None)
    from tilescout.deploy import load

    try:
        model = load(options.model)
    except tilescout.Error as error:
        sys.exit(f"error: {error}")
    tokenizer = Tokenizer.from_file(options.tokenizer or hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    # From version 1.0, encoding is done by a compiled form.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    query, *others = embed(model, tokenizer, [options.query, *options.sentences])
    for similarity, sentence in sorted(zip(np.dot(others, query), options.sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
