"""The float models that benchmarks/quantize.py quantises, and real inputs for them.

The pictures are crops of photographs that scikit-image, scikit-learn and Matplotlib ship. The sentences are from
Python's language reference, which ships as `pydoc_data`. Neither is the model's training or validation set.
"""

import importlib.util
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from model_zoo import MINILM
from PIL import Image

SIDE, TOKENS = 224, 128
# Those to quantise with, and those to judge on. No photograph is in both.
PHOTOGRAPHS = (
    {
        "skimage/data": "astronaut.png coffee.png rocket.jpg motorcycle_left.png camera.png grass.png ihc.png",
        "sklearn/datasets/images": "flower.jpg",
    },
    {
        "skimage/data": "chelsea.png coins.png brick.png",
        "sklearn/datasets/images": "china.jpg",
        "matplotlib/mpl-data/sample_data": "grace_hopper.jpg",
    },
)
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet50(folder, count):
    """The model's path, samples to quantise with, and others to judge on."""
    if not (path := folder / "resnet50.onnx").exists():
        import torch
        import transformers

        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
        torch.onnx.export(model, (torch.zeros(1, 3, SIDE, SIDE),), path, **names, opset_version=17, dynamo=False)
    return path, *(list(crops(each, count)) for each in PHOTOGRAPHS)


def crops(photographs, count):
    generator, images = np.random.default_rng(0), []
    for place, names in photographs.items():
        package, _, inside = place.partition("/")
        folder = Path(importlib.util.find_spec(package).origin).parent / inside
        images += [Image.open(folder / name).convert("RGB") for name in names.split()]
    for number in range(count):
        image = images[number % len(images)]
        side = min(image.size) * generator.uniform(0.5, 1)
        left, top = (generator.uniform(0, size - side) for size in image.size)
        pixels = np.asarray(image.resize((SIDE, SIDE), box=(left, top, left + side, top + side)), np.float32) / 255
        yield {"pixel_values": np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None])}


def minilm(folder, count):
    """Each sample is a run of sentences that fills the sequence, so no padding counts towards the SQNR."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,}\.", text)))
    np.random.default_rng(0).shuffle(sentences)

    def passages(pool):
        generator = np.random.default_rng(1)
        for _ in range(count):
            ids = np.array(tokenizer.encode(" ".join(generator.choice(pool, 20, replace=False))).ids, np.int64)
            ids = np.append(ids[: TOKENS - 1], ids[-1])[None]
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return Path(hf_hub_download(MINILM, "onnx/model.onnx")), *(list(passages(sentences[half::2])) for half in (0, 1))
