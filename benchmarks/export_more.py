#!/usr/bin/env python3
"""Export a detector and a decoder with open sizes, with PyTorch's outputs, for `check_open.py`.

    python export_more.py OUT_DIR [NAME ...]

It needs the environment of export.py. Each model is written by both of PyTorch's exporters.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import skimage.data
import skimage.transform
import torch
import transformers
from torch import nn

PROMPT = "A compiler turns a trained network into"
NEW_TOKENS = 20


def save_data(folder: Path, number: int, inputs: tuple, outputs: tuple) -> None:
    data = folder / f"test_data_set_{number}"
    data.mkdir(parents=True, exist_ok=True)
    for kind, tensors in (("input", inputs), ("output", outputs)):
        for index, tensor in enumerate(tensors):
            stored = onnx.numpy_helper.from_array(tensor.contiguous().numpy())
            onnx.save_tensor(stored, data / f"{kind}_{index}.pb")


def write(model: nn.Module, inputs: tuple, axes: dict, folder: Path, dynamo: bool) -> None:
    """`axes` names the open sizes of each input."""
    folder.mkdir(parents=True, exist_ok=True)
    if dynamo:
        dims = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
        options = {"dynamic_shapes": (tuple(dims),)}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    path = folder / "model.onnx"
    torch.onnx.export(model, inputs, path, input_names=list(axes), dynamo=dynamo, **options)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, *inputs: torch.Tensor) -> tuple:
        result = self.model(pixel_values=inputs[0])
        return result.logits, result.pred_boxes


def detr(folder: Path, dynamo: bool) -> None:
    def photos(size: tuple[int, int], *names: str) -> torch.Tensor:
        images = np.stack(
            [skimage.transform.resize(getattr(skimage.data, n)(), size) for n in names]
        )
        images = (images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()

    model = Detector().eval()
    batches = [photos((257, 331), "coffee", "astronaut"), photos((480, 640), "chelsea")]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    write(model, (batches[0],), axes, folder, dynamo)
    for number, batch in enumerate(batches):
        save_data(folder, number, (batch,), model(batch))


class Decoder(nn.Module):
    """From tokens, a mask, and each layer's past keys and values, to logits and the longer ones."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, *inputs: torch.Tensor) -> tuple:
        tokens, mask, *past = inputs
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        result = self.model(tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *[each for layer in layers for each in (layer.keys, layer.values)]


def distilgpt2(folder: Path, dynamo: bool) -> None:
    model = Decoder().eval()
    config = model.model.config

    def past(batch: int, length: int) -> list[torch.Tensor]:
        shape = batch, config.n_head, length, config.n_embd // config.n_head
        return [torch.randn(shape) for _ in range(2 * config.n_layer)]

    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {f"past_{i}": {0: "batch", 2: "past"} for i in range(2 * config.n_layer)}
    example = torch.randint(1000, (2, 3)), torch.ones(2, 8, dtype=torch.long), *past(2, 5)
    write(model, example, axes, folder, dynamo)
    save_data(folder, 0, example, model(*example))
    prompt = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        PROMPT, return_tensors="pt"
    )
    tokens = model.model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    np.savez(folder / "greedy.npz", prompt=prompt["input_ids"].numpy(), tokens=tokens.numpy())


EXPORTS = {
    f"{export.__name__}{suffix}": partial(export, dynamo=not suffix)
    for export in (detr, distilgpt2)
    for suffix in ("", "_torchscript")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPORTS))
    args = parser.parse_args()
    for name in args.names:
        torch.manual_seed(0)
        with torch.no_grad():
            EXPORTS[name](args.out_dir / name)


if __name__ == "__main__":
    main()
