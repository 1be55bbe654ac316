"""transformers' detectors, segmenters, depth and zero-shot models: tiny, random, and with a processor."""

import string
from functools import partial

import torch
import transformers as hf

from tests.support.drawing import blobs
from vitexport.models.random_weights import standardise_layers

LAYERS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
VISION = LAYERS | {"image_size": 64, "patch_size": 16}
TEXT = LAYERS | {"num_hidden_layers": 1, "vocab_size": 80, "max_position_embeddings": 32}
TEXT |= {"bos_token_id": 78, "eos_token_id": 79, "pad_token_id": 0}
QUERIES = {"num_labels": 5, "num_queries": 40, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
QUERIES |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("ffn_dim", 64), ("attention_heads", 2))
}
REAL_TIME = QUERIES | {
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
    "encoder_in_channels": [16, 24, 32],
}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_type": "basic"}
NECK = {"neck_hidden_sizes": [8, 16, 24, 32], "fusion_hidden_size": 16}
SQUARE = {"height": 64, "width": 64}


def hgnet():
    return hf.HGNetV2Config(
        stem_channels=[3, 16, 16],
        stage_in_channels=[16, 16, 16, 24],
        stage_mid_channels=[16] * 4,
        stage_out_channels=[16, 16, 24, 32],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        hidden_sizes=[16, 16, 24, 32],
        out_indices=[2, 3, 4],
    )


def dino():
    return hf.Dinov2Config(**VISION, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)


dpt = partial(dict, **VISION, **NECK, backbone_out_indices=[0, 1, 2, 3], num_labels=5)
towers = partial(dict, text_config=TEXT, vision_config=VISION, projection_dim=32)
FAMILIES = {
    "DetrForObjectDetection": (
        "Detr",
        lambda: QUERIES | {"backbone_config": hf.ResNetConfig(**STAGES, out_indices=[4])},
    ),
    "RTDetrForObjectDetection": (
        "RTDetr",
        lambda: REAL_TIME | {"backbone_config": hf.RTDetrResNetConfig(**STAGES, out_indices=[2, 3, 4])},
    ),
    "DFineForObjectDetection": ("RTDetr", lambda: REAL_TIME | {"backbone_config": hgnet()}),
    "YolosForObjectDetection": (
        "Yolos",
        lambda: VISION | {"image_size": [96, 96], "num_detection_tokens": 20, "num_labels": 5},
    ),
    "SegformerForSemanticSegmentation": (
        "Segformer",
        lambda: {
            "hidden_sizes": [16, 16, 40, 32],
            "depths": [1] * 4,
            "decoder_hidden_size": 16,
            "num_labels": 5,
        },
    ),
    "DPTForSemanticSegmentation": ("DPT", dpt),
    "UperNetForSemanticSegmentation": (
        "Segformer",
        lambda: {
            "backbone_config": hf.ResNetConfig(**STAGES, out_indices=[1, 2, 3, 4]),
            "hidden_size": 16,
            "use_auxiliary_head": False,
            "num_labels": 5,
        },
    ),
    "DPTForDepthEstimation": ("DPT", dpt),
    "DepthAnythingForDepthEstimation": (
        "DPT",
        lambda: NECK | {"backbone_config": dino(), "reassemble_hidden_size": 32, "patch_size": 16},
    ),
    "CLIPModel": ("CLIP", towers),
    "SiglipModel": ("Siglip", towers),
    "OwlViTForObjectDetection": ("OwlViT", towers),
}


def saved(name, folder):
    """The model and its image processor. Libraries start from weights with which all images give the same."""
    (processing, settings), kind = FAMILIES[name], getattr(hf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings())).eval()
    sizes = {"size": {"shortest_edge": 64}, "crop_size": SQUARE} if name == "CLIPModel" else {"size": SQUARE}
    processor = getattr(hf, f"{processing}ImageProcessorPil")(**sizes)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1 and key.endswith("weight"):
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif weight.ndim:
                weight += 0.1 * torch.randn_like(weight)
    if not hasattr(model.config, "text_config"):
        pixels = processor([blobs(seed) for seed in range(4)], return_tensors="pt")["pixel_values"]
        standardise_layers(model, lambda: model(pixels))
    if name.startswith("Segformer"):  # Or one class wins everywhere.
        model.decode_head.classifier.bias.data -= model(pixels).logits.detach().mean((0, 2, 3))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if hasattr(model.config, "text_config"):
        tokenizer().save_pretrained(folder)
    return model, processor


def tokenizer():
    """CLIP's, with letters for its tokens."""
    words = ["!", *string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase), ",</w>"]
    ends = {"<|startoftext|>": TEXT["bos_token_id"], "<|endoftext|>": TEXT["eos_token_id"]}
    words += [f"unused{index}" for index in range(TEXT["bos_token_id"] - len(words))]
    return hf.CLIPTokenizer({word: index for index, word in enumerate(words)} | ends, [], pad_token="!")
