"""Public architectures, built small from their configurations and trained at the least budget."""

import copy

import pytest
import timm
import torch
import transformers as hf
from exactness import differences, state_of
from support import peak_of
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation

import slimgrad


def classifier(model, side=64):
    images, labels = torch.randn(4, 3, side, side), torch.randint(10, (4,))
    return model, lambda m: nn.functional.cross_entropy(m(images), labels)


def from_timm(name, side=64, **options):
    return classifier(timm.create_model(name, num_classes=10, **options), side)


def detector(model):
    images = [torch.rand(3, 96, 96), torch.rand(3, 80, 96)]
    boxes, masks = torch.tensor([[8.0, 8, 50, 60], [30, 20, 90, 70]]), torch.rand(2, 96, 96) > 0.5
    targets = [
        {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks[:, : image.shape[1]]} for image in images
    ]
    return model, lambda m: sum(m(images, targets).values())


def small_pyramid(**options):
    backbone = models.resnet.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    return detection.backbone_utils.BackboneWithFPN(backbone, {"layer1": "0", "layer2": "1"}, [64, 128], 16, **options)


def two_stage(kind):
    anchors = detection.rpn.AnchorGenerator(((16,), (32,), (64,)), ((1.0,),) * 3)
    return detector(kind(small_pyramid(), 3, 96, 96, rpn_anchor_generator=anchors, box_batch_size_per_image=8))


def retinanet():
    anchors = detection.rpn.AnchorGenerator(((16,), (32,), (64,)), ((1.0,),) * 3)
    return detector(detection.RetinaNet(small_pyramid(), 3, 96, 96, anchor_generator=anchors))


def segmenter(model):
    images, labels = torch.randn(2, 3, 64, 64), torch.randint(5, (2, 64, 64))
    return model, lambda m: nn.functional.cross_entropy(m(images)["out"], labels)


def recurrent(cell):
    sequence = torch.randn(48, 16, 32)
    return cell(32, 48, num_layers=2, dropout=0.1), lambda m: m(sequence)[0].square().mean()


def language_model(config, kind=hf.AutoModelForCausalLM):
    ids = torch.randint(3, config.vocab_size, (4, 48))
    mask = torch.arange(48) < torch.tensor([[48], [40], [33], [48]])
    return kind.from_config(config), lambda m: m(input_ids=ids, attention_mask=mask, labels=ids).loss


def whisper():
    config = hf.WhisperConfig(
        vocab_size=200, num_mel_bins=16, max_source_positions=40, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        decoder_start_token_id=1, **SEQ2SEQ,
    )  # fmt: skip
    sound, ids = torch.randn(4, 16, 80), torch.randint(3, 200, (4, 24))
    return hf.WhisperForConditionalGeneration(config), lambda m: m(input_features=sound, labels=ids).loss


def segformer():
    config = hf.SegformerConfig(hidden_sizes=[8, 16, 20, 32], decoder_hidden_size=16, num_labels=5)
    images, labels = torch.randn(2, 3, 64, 64), torch.randint(5, (2, 64, 64))
    return hf.SegformerForSemanticSegmentation(config), lambda m: m(pixel_values=images, labels=labels).loss


ENCODER = dict(vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=4)  # noqa: C408
DECODER = ENCODER | {"num_key_value_heads": 2}
SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
ARCHITECTURES = {
    "resnet": lambda: classifier(models.resnet18(num_classes=10)),
    "densenet": lambda: classifier(models.DenseNet(8, (3, 3, 3), 16, drop_rate=0.1, num_classes=10)),
    "mobilenet_v2": lambda: classifier(models.mobilenet_v2(width_mult=0.25, num_classes=10)),
    "shufflenet": lambda: classifier(models.shufflenet_v2_x0_5(num_classes=10)),
    "squeezenet": lambda: classifier(models.squeezenet1_1(num_classes=10)),
    "swin": lambda: classifier(models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=10)),
    "efficientnet": lambda: from_timm("test_efficientnet", drop_path_rate=0.2),
    "convnext": lambda: from_timm("convnext_atto", dims=(16, 24, 32, 48), drop_path_rate=0.2),
    "nfnet": lambda: from_timm("test_nfnet"),
    "vit": lambda: from_timm("test_vit", img_size=64, patch_size=8),
    "mlp_mixer": lambda: classifier(timm.models.MlpMixer(10, 64, patch_size=8, num_blocks=4, embed_dim=32)),
    "faster_rcnn": lambda: two_stage(detection.FasterRCNN),
    "mask_rcnn": lambda: two_stage(detection.MaskRCNN),
    "retinanet": retinanet,
    "lraspp": lambda: segmenter(segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=5)),
    "segformer": segformer,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "gpt2": lambda: language_model(hf.GPT2Config(**ENCODER, bos_token_id=1, eos_token_id=2)),
    "llama": lambda: language_model(hf.LlamaConfig(**DECODER)),
    "bert": lambda: language_model(hf.BertConfig(**ENCODER), hf.AutoModelForMaskedLM),
    "mixtral": lambda: language_model(hf.MixtralConfig(**DECODER, num_local_experts=4, router_jitter_noise=0.01)),
    "mamba": lambda: language_model(hf.MambaConfig(vocab_size=200, hidden_size=16, state_size=4, num_hidden_layers=2)),
    "t5": lambda: language_model(
        hf.T5Config(**ENCODER, d_kv=8, d_ff=64, decoder_start_token_id=0), hf.AutoModelForSeq2SeqLM
    ),
    "bart": lambda: language_model(hf.BartConfig(vocab_size=200, **SEQ2SEQ), hf.AutoModelForSeq2SeqLM),
    "whisper": whisper,
}
HIGH_FLOORS = {
    "nfnet": "at this size, the backward of one convolution takes 0.6 of plain's peak",
    "retinanet": "at this size, the backward of the stem takes 0.7 of plain's peak",
}


def two_steps(model, loss_of):
    """The second follows a plan."""
    torch.manual_seed(1)
    losses = []
    for _ in range(2):
        losses.append(loss_of(model))
        losses[-1].backward()
    return [*losses, *state_of(model), torch.get_rng_state()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_is_exact_at_the_least_budget(name):
    model, loss_of = ARCHITECTURES[name]()
    slim = slimgrad.slim(copy.deepcopy(model.train()), "min")
    assert differences(two_steps(model, loss_of), two_steps(slim, loss_of)) == []

    plain_peak, peak = (peak_of(lambda each=each: loss_of(each).backward()) for each in (model, slim))
    stats = slimgrad.scope_of(slim).stats()
    assert peak < plain_peak
    if stats.plain_saved_bytes > 0.75 * plain_peak and name not in HIGH_FLOORS:
        assert peak <= 0.6 * plain_peak
