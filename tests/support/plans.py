"""What NVIDIA's compiler must make of each built-in family. TensorRT-RTX shows it without a GPU."""

import pytest

import vitexport

PRECISIONS = ("fp32", "fp16", "int8")

PLANS = {
    "t2t_vit_14": (60, 53, 64, 1),
    "t2t_vit_14_resnext": (60, 57, 64, 1),
    "t2t_vit_14_se": (67, 53, 68, 2),
    "t2t_vit_14_wide": (62, 55, 65, 1),
    "t2t_vit_16_ghost": (73, 58, 63, 2),
    "t2t_vit_19": (60, 53, 64, 1),
    "t2t_vit_24": (62, 55, 65, 1),
    "t2t_vit_7": (60, 53, 64, 1),
    "t2t_vit_c_14": (33, 26, 33, 1),
    "t2t_vit_dense": (66, 56, 70, 2),
    "t2t_vit_t_14": (56, 47, 54, 3),
    "t2t_vit_t_19": (56, 47, 54, 3),
    "t2t_vit_t_24": (57, 49, 55, 3),
    "tiny_t2t": (61, 54, 65, 1),
    "tiny_vit": (52, 38, 42, 2),
    "tiny_vivit_dot-product": (44, 36, 28, 4),
    "tiny_vivit_encoder": (72, 53, 54, 3),
    "tiny_vivit_none": (35, 28, 30, 1),
    "tiny_vivit_self-attention": (54, 42, 48, 4),
    "vit_base_patch16_224": (36, 30, 31, 1),
    "vit_huge_patch14_224": (34, 27, 29, 1),
    "vit_large_patch16_224": (34, 27, 29, 1),
    "vit_small_patch16_224": (34, 27, 29, 1),
    "vit_tiny_patch16_224": (34, 27, 29, 1),
    "whole T2T-ViT-14": (232, 139, 206, 13),
    "whole ViT-B": (208, 130, 151, 11),
}
"""The most kernels in FP32, FP16 and INT8, and the attentions that fuse in the last two.

A registry's name stands for its shallow copy. One attention that stops fusing adds at least two kernels.
"""


def assert_sound_plan(family, precision, layers):
    *most_kernels, fused = PLANS[family]
    assert layers.kernels <= most_kernels[PRECISIONS.index(precision)]
    assert layers.fused_attention == (0 if precision == "fp32" else fused)
    assert (layers.unreadable, layers.unscaled_sums) == (0, 0)
    assert next(iter(layers.work)) == precision, "it is the narrowest type in the plan"
    assert sum(layers.work.values()) == pytest.approx(1, abs=1e-3), "every product is accounted for"
    assert {each.gives for each in layers.product_types if each.takes == "int8"} <= {"fp32", "int8"}


def assert_sound_plans(family, bundle, least_bytes=100_000):
    pytest.importorskip("tensorrt_rtx")
    for precision in PRECISIONS:
        engine = vitexport.build_engine(bundle, precision=precision, retry=False)
        if engine.layers.kernels > PLANS[family][PRECISIONS.index(precision)]:
            # Rarely, the compiler makes another plan of the very same file. A worse file fails twice.
            engine = vitexport.build_engine(bundle, precision=precision, retry=False)
        assert engine.path.stat().st_size > least_bytes
        assert_sound_plan(family, precision, engine.layers)
