"""DINOv2's linear protocol (Oquab and others, 2023), on Fashion-MNIST.

python examples/dinov2_linear.py /usr/share/datasets/fashion-mnist [IMAGES]

The features are the class token of the last block or of the last four, with or without the mean of
the patches. Validation rows choose among those, and choose the penalty. The images are enlarged to
112 pixels, where the paper has 224. This needs transformers, and downloads the network.
"""

import gzip
import sys
from pathlib import Path

import torch
from transformers import AutoModel

import torchlogit

model = AutoModel.from_pretrained("facebook/dinov2-small")
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def token(output):
    return model.layernorm(output[:, 0])


def patches(output):
    return model.layernorm(output[:, 1:]).mean(1)


x, y = (Path(sys.argv[1], f"train-{name}-ubyte.gz") for name in ("images-idx3", "labels-idx1"))
x, y = (torch.ByteTensor(bytearray(gzip.decompress(file.read_bytes()))) for file in (x, y))
x = x[16:].view(-1, 1, 28, 28)[: int(sys.argv[2]) if sys.argv[2:] else 4000]
x = (torch.nn.functional.interpolate(x / 255, 112, mode="bicubic") - MEAN) / SPREAD
batches = list(zip(x.split(32), y[8 : 8 + len(x)].split(32), strict=True))
train, val, test = batches[::2], batches[1::4], batches[3::4]
blocks = [f"encoder.layer.{block}" for block in range(8, 12)]
grid = {"layers": [blocks[-1], blocks], "pool": [token, [token, patches]]}
probes = torchlogit.probe_layers(model, train, val, test_loader=test, select="accuracy", **grid)
print(probes)
