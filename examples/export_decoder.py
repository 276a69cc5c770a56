"""Write one step of a Hugging Face language model as ONNX, with its cache of keys and values as inputs and outputs.

    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx

This script needs PyTorch and transformers, and for --int4 onnxruntime and onnx-ir.
generate_text.py has the next steps.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Step(torch.nn.Module):
    """It gives the logits of the last token only, since a prompt's others are never read."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
        logits = self.model(input_ids, use_cache=True, logits_to_keep=1, **given).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def export(model, path):
    # Sizes of 0 or 1 would be traced as special cases.
    with torch.no_grad():
        layers = model(torch.ones(2, 5, dtype=torch.long), use_cache=True).past_key_values.layers
    past = [each for layer in layers for each in (layer.keys, layer.values)]
    names = [f"{number}.{kind}" for number in range(len(layers)) for kind in ("key", "value")]
    new = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": new, "attention_mask": {0: "batch_size", 1: "total_sequence_length"}, "position_ids": new}
    axes |= {f"past_key_values.{name}": {0: "batch_size", 2: "past_sequence_length"} for name in names}
    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)
    torch.onnx.export(
        Step(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=list(axes),
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_axes=axes,
        opset_version=18,
        dynamo=False,
    )


def to_four_bits(path):
    """Each MatMul's weight becomes blocks of 32 codes. Accuracy level 4 lets the product round its input to int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(path, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("output", metavar="MODEL.onnx")
    parser.add_argument("--int4", action="store_true", help="quantise the weights with ONNX Runtime")
    options = parser.parse_args()
    export(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), options.output)
    if options.int4:
        to_four_bits(options.output)


if __name__ == "__main__":
    main()
