"""Published architectures as PyTorch modules, at their published sizes, with seeded random weights and inputs.

It needs torch and transformers, and downloads nothing.
"""

import sys

import torch

# transformers imports a package of this name if it finds one, and would find the benchmark beside this file.
sys.modules["kernels"] = None
import transformers  # noqa: E402


def tokens(length, name="input_ids"):
    return {name: torch.randint(1000, 30000, (1, length))}


def sentence(length):
    """Tokens whose last eighth is padding."""
    return tokens(length) | {"attention_mask": (torch.arange(length) < length - length // 8).long()[None]}


def image(side):
    return {"pixel_values": torch.randn(1, 3, side, side)}


def encoder(width, layers, heads):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


SMOLLM2 = encoder(576, 30, 9) | {"intermediate_size": 1536, "num_key_value_heads": 3, "vocab_size": 49152}
RESNET18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
# Each has its class in transformers, the settings that differ from that class's, and its inputs.
TABLE = {
    "bert-small": ("BertModel", encoder(512, 4, 8), lambda: sentence(128)),
    "bert-base": ("BertModel", {}, lambda: sentence(128)),
    "distilbert": ("DistilBertForSequenceClassification", {}, lambda: sentence(128)),
    "t5-small": ("T5Model", {}, lambda: sentence(128) | tokens(32, "decoder_input_ids")),
    "distilgpt2": ("GPT2LMHeadModel", {"n_layer": 6}, lambda: tokens(64)),
    "smollm2-135m": ("LlamaForCausalLM", SMOLLM2 | {"tie_word_embeddings": True}, lambda: tokens(64)),
    "vit-tiny": ("ViTForImageClassification", encoder(192, 12, 3) | {"num_labels": 1000}, lambda: image(224)),
    "swin-tiny": ("SwinForImageClassification", {"num_labels": 1000}, lambda: image(224)),
    "convnext-tiny": ("ConvNextForImageClassification", {"num_labels": 1000}, lambda: image(224)),
    "mobilenet-v2": ("MobileNetV2ForImageClassification", {"num_labels": 1001}, lambda: image(224)),
    "resnet18": ("ResNetForImageClassification", RESNET18, lambda: image(224)),
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}, lambda: image(224)),
    "whisper-tiny": (
        "WhisperForConditionalGeneration",
        {},
        lambda: {"input_features": torch.randn(1, 80, 3000)} | tokens(16, "decoder_input_ids"),
    ),
    "wav2vec2-base": ("Wav2Vec2ForCTC", {}, lambda: {"input_values": torch.randn(1, 32000)}),
    "detr-resnet50": (
        "DetrForObjectDetection",
        {"num_labels": 91, "backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}},
        lambda: image(480),
    ),
    "yolos-tiny": (
        "YolosForObjectDetection",
        encoder(192, 12, 3) | {"num_labels": 91, "image_size": [800, 1333], "use_mid_position_embeddings": False},
        lambda: image(416),
    ),
}


class Plain(torch.nn.Module):
    """A model of transformers that takes tensors in order, and gives a tuple of its predictions."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        outputs = self.model(**dict(zip(self.names, tensors, strict=True)))
        predictions = tuple(outputs[key] for key in ("logits", "pred_boxes") if key in outputs)
        return predictions or (outputs["last_hidden_state"],)


@torch.no_grad()
def build(name, batch=1):
    """A module in evaluation mode, and its inputs by name. Call it as `module(*inputs.values())`."""
    class_name, settings, make_inputs = TABLE[name]
    torch.manual_seed(0)
    kind, samples = getattr(transformers, class_name), [make_inputs() for _ in range(batch)]
    inputs = {key: torch.cat([each[key] for each in samples]) for key in samples[0]}
    config = kind.config_class(**settings)
    config.use_cache = False
    module = Plain(kind(config), list(inputs)).eval().requires_grad_(False)
    # New biases are zeros and new scales ones, which an exporter would fold away.
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    # Without statistics that suit the weights, activations vanish or overflow with depth.
    if norms := [each for each in module.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        module(*inputs.values())
    return module.eval(), inputs
