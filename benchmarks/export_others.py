#!/usr/bin/env python3
"""Export networks that the cost model was not fitted to, odd image sizes and larger batches.

    python export_others.py OUT_DIR [NAME ...]

It needs the environment of export.py, and writes the same kind of folder.
"""

import argparse
from functools import partial
from pathlib import Path

import timm
import torch
import transformers
from export import Case, FirstOutput, export, photo, seeded_cnn, text_encoder
from torch import nn


def resnet(name: str, batch: int, height: int, width: int) -> Case:
    names = ("chelsea", "coffee", "astronaut", "rocket") * 2
    images = torch.cat([photo(max(height, width), each) for each in names[:batch]])
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True)
    return model, {"data": images[..., :height, :width].contiguous()}


class UNet(nn.Module):
    def __init__(self, outer: int = 3, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        width, *deeper = widths
        self.enter = self.pair(outer, width)
        if deeper:
            rise = nn.ConvTranspose2d(deeper[0], width, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), UNet(width, tuple(deeper)), rise)
            self.leave = self.pair(2 * width, width)

    @staticmethod
    def pair(channels: int, filters: int) -> nn.Module:
        layers = [nn.Conv2d(each, filters, 3, padding=1) for each in (channels, filters)]
        return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.enter(x)
        return self.leave(torch.cat([x, self.inner(x)], 1)) if hasattr(self, "inner") else x


def whisper_encoder() -> Case:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstOutput(model, ["input_features"]), {"input_features": torch.randn(1, 80, 3000) / 2}


def long_text() -> Case:
    """Half of it is padding."""
    model, inputs = text_encoder("distilbert/distilbert-base-uncased")
    inputs = {name: x.repeat(1, 4) for name, x in inputs.items()}
    inputs["attention_mask"][:, 256:] = 0
    return model, inputs


FAMILIES = (
    *("vgg11_bn", "densenet121", "googlenet", "regnet_y_800mf", "efficientnet_b0"),
    *("mobilenet_v3_large", "shufflenet_v2_x1_0", "convnext_tiny", "swin_t"),
)
BUILDERS = {
    **{name: partial(seeded_cnn, name) for name in FAMILIES},
    "googlenet": partial(seeded_cnn, "googlenet", aux_logits=False, init_weights=False),
    "unet": lambda: (UNet(), {"data": photo(256)}),
    "whisper_encoder": whisper_encoder,
    "distilbert_512": long_text,
    "resnet18_batch8": partial(resnet, "resnet18", 8, 224, 224),
    "resnet50_batch8": partial(resnet, "resnet50", 8, 224, 224),
    "resnet18_161x203": partial(resnet, "resnet18", 1, 161, 203),
    "resnet50_333x251": partial(resnet, "resnet50", 1, 333, 251),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", default=list(BUILDERS))
    args = parser.parse_args()
    for name in args.names:
        export(BUILDERS[name], args.out_dir / name)


if __name__ == "__main__":
    main()
