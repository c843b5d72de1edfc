"""One of eight workers loads its share of some layers of a 70B model onto its GPU. Needs only torch, and a GPU.

The floor is one pinned copy of as many bytes. The baseline hands the loaders the mapped version as it is.
Then a hundredth of the values changes, and is patched in.
"""

import json
import time

import torch
from wire import seconds

from torchrl_vllm.wire.layout import Layout, Manifest, Spec
from torchrl_vllm.wire.plan import LoadPlan
from torchrl_vllm.wire.segment import Segment
from torchrl_vllm.worker.copies import PlainCopy
from torchrl_vllm.worker.patch import Comparison
from torchrl_vllm.worker.upload import Uploader

WORKERS = 8
# Each with the dimension that the workers split.
LAYER = {
    "qkv": ((10240, 8192), 0),
    "o": ((8192, 8192), 1),
    "up": ((57344, 8192), 0),
    "down": ((8192, 28672), 1),
}


def main():
    device = torch.device("cuda", 0)
    shrink = 8 if "simulated" in torch.cuda.get_device_name() else 1
    shapes = {
        f"{layer}.{name}": (tuple(side // shrink for side in shape), dim)
        for layer in range(2)
        for name, (shape, dim) in LAYER.items()
    }
    layout = Layout(Spec.of(name, torch.bfloat16, shape) for name, (shape, _) in shapes.items())
    boxes = {
        name: tuple((0, side // WORKERS if n == dim else side) for n, side in enumerate(shape))
        for name, (shape, dim) in shapes.items()
    }
    live = {
        n: torch.empty([stop for _, stop in box], dtype=torch.bfloat16, device=device)
        for n, box in boxes.items()
    }
    staged = Segment.create(layout.nbytes)
    staged.data.fill_(1)
    mapped, plain, uploader = Segment.open(staged.address), Segment.open(staged.address), Uploader(device)

    def load(tensors):
        for name, tensor in tensors:
            dim = shapes[name][1]
            live[name].copy_(tensor.narrow(dim, 0, live[name].shape[dim]))

    baseline = seconds(lambda: load(plain.views(layout).items()))
    began = time.perf_counter()
    uploader.prepare(mapped, layout, boxes)
    first = time.perf_counter() - began
    packing = seconds(lambda: uploader.prepare(mapped, layout, boxes))
    ours = seconds(lambda: load(uploader.tensors(mapped.views(layout), boxes.items())))
    pinned = torch.zeros(layout.nbytes // WORKERS, dtype=torch.uint8).pin_memory()
    floor = seconds(lambda: pinned.to(device, non_blocking=True))

    views, copies = mapped.views(layout), {}
    for name, (shape, _) in shapes.items():
        own = live[name]
        copies[name] = [PlainCopy(name, f"{name}.w", own.numel(), 0, tuple(own.shape), (shape[1], 1), 0)]
    staged.data.view(torch.int16)[torch.randint(layout.nbytes // 2, (layout.nbytes // 200,))] += 1
    uploader.prepare(mapped, layout, boxes)
    parameters = {f"{name}.w": torch.nn.Parameter(own, requires_grad=False) for name, own in live.items()}
    comparison = Comparison(
        parameters,
        lambda copy: uploader.packed(copy.view_of(views[copy.tensor])),
        device,
        1 << 30,
        lambda: None,
    )
    plan, patches = LoadPlan.whole(Manifest(layout.specs)), []
    comparing = seconds(lambda: patches.append(comparison.patch(plan, list(shapes), copies)))
    assert len(patches[-1].parameters) == len(shapes)
    patching = seconds(patches[-1].apply)
    figures = {
        "pause_GB_per_s": len(pinned) / ours / 1e9,
        "pause_over_floor": ours / floor,
        "pause_over_baseline": ours / baseline,
        "packing_over_pause": packing / ours,
        "first_pinning_over_pause": first / ours,
        "comparing_over_pause": comparing / ours,
        "patch_over_pause": patching / ours,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
