"""Two of torchvision's detectors, whole: from a picture to boxes, scores and labels.

Their own post-processing branches on how many boxes there are, which torch.export refuses. The
modules here take every layer and setting from torchvision's, and find the same boxes without a
branch. The weights are random, and scaled so that some boxes pass and none in a `blank` picture.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.models.detection.transform import resize_boxes

PICTURE = (3, 360, 480)
Detections = tuple[Tensor, Tensor, Tensor]


def best_of_each_group(boxes: Tensor, scores: Tensor, groups: Tensor, overlap: float) -> Tensor:
    """ops.batched_nms, which moves the groups apart, for any number of boxes within a picture."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return ops.nms(boxes + (groups * extent)[:, None], scores, overlap)


class Detector(nn.Module):
    """`stock` is torchvision's model, which takes a list of pictures."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def detect(self, features: list[Tensor], size: tuple[int, int]) -> Detections:
        raise NotImplementedError

    def forward(self, picture: Tensor) -> Detections:
        batch, _ = self.stock.transform([picture])
        size = batch.image_sizes[0]
        boxes, scores, labels = self.detect(list(self.stock.backbone(batch.tensors).values()), size)
        return resize_boxes(boxes, size, picture.shape[1:]), scores, labels

    def blank(self) -> Tensor:
        """A picture in which nothing is found."""
        return torch.tensor(self.stock.transform.image_mean)[:, None, None].expand(PICTURE).clone()

    def fix_anchors(self, generator: nn.Module, picture: Tensor) -> None:
        batch, _ = self.stock.transform([picture])
        features = list(self.stock.backbone(batch.tensors).values())
        self.anchors = nn.Buffer(generator(batch, features)[0])


class SSDLite(Detector):
    def detect(self, features: list[Tensor], size: tuple[int, int]) -> Detections:
        ssd = self.stock
        heads = ssd.head(features)
        boxes = ssd.box_coder.decode_single(heads["bbox_regression"][0], self.anchors)
        boxes = ops.clip_boxes_to_image(boxes, size)
        scores, anchors = heads["cls_logits"][0].softmax(-1).t()[1:].topk(ssd.topk_candidates)
        classes, places = torch.where(scores > ssd.score_thresh)
        boxes, scores = boxes[anchors[classes, places]], scores[classes, places]
        labels = classes + 1
        keep = best_of_each_group(boxes, scores, labels, ssd.nms_thresh)[: ssd.detections_per_img]
        return boxes[keep], scores[keep], labels[keep]


class FasterRCNN(Detector):
    def propose(self, features: list[Tensor], size: tuple[int, int]) -> Tensor:
        rpn = self.stock.rpn
        by_level, deltas = rpn.head(features)
        counts = [logits.numel() for logits in by_level]
        logits, deltas = concat_box_prediction_layers(by_level, deltas)
        best = rpn._get_top_n_idx(logits.view(1, -1), counts)[0]
        levels = torch.cat([torch.full((count,), level) for level, count in enumerate(counts)])
        boxes = rpn.box_coder.decode_single(deltas[best], self.anchors[best])
        boxes, scores = ops.clip_boxes_to_image(boxes, size), logits[best, 0].sigmoid()
        (keep,) = torch.where(is_large(boxes, rpn.min_size) & (scores >= rpn.score_thresh))
        boxes, scores, levels = boxes[keep], scores[keep], levels[best[keep]]
        keep = best_of_each_group(boxes, scores, levels, rpn.nms_thresh)
        return boxes[keep[: rpn.post_nms_top_n()]]

    def pool(self, features: list[Tensor], proposals: Tensor) -> Tensor:
        pooler = self.stock.roi_heads.box_roi_pool
        levels = pooler.map_levels([proposals])
        rois = nn.functional.pad(proposals, (1, 0))
        pooled = rois.new_zeros(rois.shape[0], features[0].shape[1], *pooler.output_size)
        for level, scale in enumerate(pooler.scales):
            (own,) = torch.where(levels == level)
            pooled[own] = ops.roi_align(
                features[level], rois[own], pooler.output_size, scale, pooler.sampling_ratio
            )
        return pooled

    def detect(self, features: list[Tensor], size: tuple[int, int]) -> Detections:
        heads = self.stock.roi_heads
        proposals = self.propose(features, size)
        logits, deltas = heads.box_predictor(heads.box_head(self.pool(features, proposals)))
        boxes = heads.box_coder.decode_single(deltas, proposals).unflatten(1, (-1, 4))
        boxes, scores = ops.clip_boxes_to_image(boxes[:, 1:], size), logits.softmax(-1)[:, 1:]
        rows, classes = torch.where((scores > heads.score_thresh) & is_large(boxes, 1e-2))
        boxes, scores, labels = boxes[rows, classes], scores[rows, classes], classes + 1
        keep = best_of_each_group(boxes, scores, labels, heads.nms_thresh)
        keep = keep[: heads.detections_per_img]
        return boxes[keep], scores[keep], labels[keep]


def is_large(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= least) & (boxes[..., 3] - boxes[..., 1] >= least)


def make_picture() -> Tensor:
    """Noise over coarse patches, from 0 to 1."""
    patches = nn.functional.interpolate(torch.rand(1, 3, 6, 8), PICTURE[1:])[0]
    return 0.7 * patches + 0.3 * torch.rand(PICTURE)


def scale_weights(model: nn.Module, picture: Tensor, spreads: dict[nn.Module, float]) -> None:
    """Clears each bias, and gives each layer's outputs a spread of 1, or that in `spreads`."""

    def scale(layer: Any, _: Any, output: Tensor) -> Tensor:
        hooks.pop(layer).remove()  # a layer may serve several levels
        factor = spreads.get(layer, 1) / output.square().mean().sqrt()
        layer.weight *= factor
        return output * factor

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = {layer: layer.register_forward_hook(scale) for layer in layers}
    for layer in layers:
        if layer.bias is not None:
            layer.bias.zero_()
    model(picture)


@torch.no_grad()
def ssdlite() -> tuple[Detector, tuple[Tensor]]:
    torch.manual_seed(0)
    stock = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    model, picture = SSDLite(stock).eval(), make_picture()
    model.fix_anchors(stock.anchor_generator, picture)
    stock.score_thresh, threshold = 1, stock.score_thresh  # spares the scaling a needless search
    scale_weights(model, picture, {})
    stock.score_thresh = threshold
    for block in stock.head.classification_head.module_list:
        block[-1].bias[:: stock.head.classification_head.num_columns] = 9.5  # the background's
    return model, (picture,)


@torch.no_grad()
def faster_rcnn() -> tuple[Detector, tuple[Tensor]]:
    torch.manual_seed(0)
    stock = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    model, picture = FasterRCNN(stock).eval(), make_picture()
    model.fix_anchors(stock.rpn.anchor_generator, picture)
    stock([picture])  # its pooler learns the levels' scales
    proposer, predictor = stock.rpn.head, stock.roi_heads.box_predictor
    scale_weights(model, picture, {proposer.bbox_pred: 0.3, predictor.cls_score: 2})
    proposer.cls_logits.bias.fill_(-3.2)
    predictor.cls_score.bias[0] = 7
    return model, (picture,)
