"""Very small checkpoints of transformers for segmentation and depth, with processors like the published ones."""

import tiny
import torch
import transformers as hf

from segdepth.core.devices import seeded

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
STAGES = {"out_indices": [1, 2, 3, 4]}
NECK = {"neck_hidden_sizes": [8, 8, 8, 8], "fusion_hidden_size": 8}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def square(side):
    return {"height": side, "width": side}


def upernet(classes):
    backbone = hf.ConvNextConfig(**tiny.CONFIGS["ConvNext"], **STAGES)
    config = hf.UperNetConfig(backbone_config=backbone, hidden_size=8, use_auxiliary_head=False, num_labels=classes)
    return hf.UperNetForSemanticSegmentation(config), hf.SegformerImageProcessorPil(size=square(64))


def beit(classes):
    config = hf.BeitConfig(**VIT, **STAGES, image_size=64, use_auxiliary_head=False, num_labels=classes)
    return hf.BeitForSemanticSegmentation(config), hf.BeitImageProcessorPil(size=square(64))


def dpt_config(**settings):
    return hf.DPTConfig(**VIT, **NECK, image_size=64, backbone_out_indices=[0, 1, 2, 3], **settings)


def dpt_semantic(classes):
    config = dpt_config(num_labels=classes, use_auxiliary_head=False)
    return hf.DPTForSemanticSegmentation(config), hf.DPTImageProcessorPil(size=square(64))


def mobilevit(classes):
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8}
    model = hf.MobileViTForSemanticSegmentation(hf.MobileViTConfig(**sizes, output_stride=16, num_labels=classes))
    return model, hf.MobileViTImageProcessorPil(size={"shortest_edge": 64}, do_center_crop=False)


def data2vec(classes):
    config = hf.Data2VecVisionConfig(**VIT, out_indices=[0, 1, 2, 3], image_size=64, num_labels=classes)
    return hf.Data2VecVisionForSemanticSegmentation(config), hf.BeitImageProcessorPil(size=square(64))


def mobilenet(classes):
    config = hf.MobileNetV2Config(depth_multiplier=0.1, output_stride=16, num_labels=classes)
    processor = hf.MobileNetV2ImageProcessorPil(size={"shortest_edge": 65}, do_center_crop=False)
    return hf.MobileNetV2ForSemanticSegmentation(config), processor


def maskformer(classes):
    decoder = hf.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=16, num_queries=6, backbone_config=resnet())
    widths = {"fpn_feature_size": 32, "mask_feature_size": 32}
    config = hf.MaskFormerConfig(backbone_config=resnet(), decoder_config=decoder, **widths, num_labels=classes)
    processor = hf.MaskFormerImageProcessorPil(size={"shortest_edge": 128, "longest_edge": 256})
    return hf.MaskFormerForInstanceSegmentation(config), processor


def resnet():
    return hf.ResNetConfig(**tiny.CONFIGS["ResNet"], **STAGES)


def mask2former(classes):
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), 32)
    layers = {"encoder_layers": 1, "decoder_layers": 2, "encoder_feedforward_dim": 16, "num_attention_heads": 2}
    backbone = hf.SwinConfig(**tiny.CONFIGS["Swin"], **STAGES)
    config = hf.Mask2FormerConfig(backbone_config=backbone, **widths, **layers, num_queries=6, num_labels=classes)
    processor = hf.Mask2FormerImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 90})
    return hf.Mask2FormerForUniversalSegmentation(config), processor


def eomt(classes, **processor):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_blocks": 1, "num_queries": 6}
    model = hf.EomtForUniversalSegmentation(hf.EomtConfig(**sizes, image_size=64, num_labels=classes))
    split = {"size": {"shortest_edge": 64, "longest_edge": None}, "do_split_image": True}
    return model, hf.EomtImageProcessorPil(**processor or split)


def eomt_padded(classes):
    return eomt(classes, size={"shortest_edge": 64, "longest_edge": 64}, do_pad=True)


def dinov2():
    return hf.Dinov2Config(**tiny.CONFIGS["Dinov2"], **STAGES, reshape_hidden_states=False)


def depth_anything(_, **settings):
    config = hf.DepthAnythingConfig(
        backbone_config=dinov2(), reassemble_hidden_size=16, head_hidden_size=8, **NECK, **settings
    )
    processor = hf.DPTImageProcessorPil(size=square(70), keep_aspect_ratio=True, ensure_multiple_of=14, **IMAGENET)
    return hf.DepthAnythingForDepthEstimation(config), processor


def depth_anything_metric(_):
    return depth_anything(_, depth_estimation_type="metric", max_depth=20)


def dpt_depth(_):
    return hf.DPTForDepthEstimation(dpt_config()), hf.DPTImageProcessorPil(size=square(64))


def dpt_padded(_):
    scaling = {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 57]}
    processor = hf.DPTImageProcessorPil(do_resize=False, do_pad=True, size_divisor=14, **scaling)
    return hf.DPTForDepthEstimation(hf.DPTConfig(backbone_config=dinov2(), **NECK)), processor


def glpn(_):
    return hf.GLPNForDepthEstimation(hf.GLPNConfig(**tiny.MIT, decoder_hidden_size=8)), hf.GLPNImageProcessorPil()


def zoedepth(_):
    backbone = hf.BeitConfig(**VIT, **STAGES, image_size=64, reshape_hidden_states=False)
    widths = dict.fromkeys(("bottleneck_features", "num_relative_features", "bin_embedding_dim"), 8)
    bins = [{"n_bins": 8, "min_depth": 0.001, "max_depth": 10.0}]
    config = hf.ZoeDepthConfig(backbone_config=backbone, **NECK, **widths, bin_configurations=bins)
    processor = hf.ZoeDepthImageProcessorPil(size={"height": 64, "width": 96}, ensure_multiple_of=32)
    return hf.ZoeDepthForDepthEstimation(config), processor


def save(make, folder, classes=3, seed=0):
    """Saves one of the above with lively weights. Returns the model, in evaluation mode, and its processor."""
    with seeded(seed):
        model, processor = make(classes)
        tiny.enliven(model)
        if make in (mobilevit, mobilenet):  # they are so deep that nothing of the image would reach their end
            torch.optim.swa_utils.update_bn([tiny.images(4).permute(0, 3, 1, 2) / 255], model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("head.head.4.bias", "head.conv3.bias")):
            tensor.add_(3)  # or the last ReLU may give 0 everywhere
        elif name == "attn_mask_probs":
            tensor.zero_()  # as at the end of EoMT's training
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
