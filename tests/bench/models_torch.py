"""The baseline for models: PyTorch processes that each hold the weights and replay CUDA graphs.

Arguments: processes, seconds. Prints a line once PyTorch is imported, touches the GPU only after a
line of input, and then prints JSON.
"""

import json
import multiprocessing
import sys

import torch
import torchvision
from timing import SPREAD_LENGTHS, rate_of
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional


class Encoder(nn.Module):
    """MiniLM-L6, with one product for q, k and v, fused attention, and no mask."""

    def __init__(self, width=384):
        super().__init__()
        self.words, self.places = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        sizes = (1, 3), (1, 1), (1, 4), (4, 1)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [nn.Linear(a * width, b * width) for a, b in sizes]
                + [nn.LayerNorm(width), nn.LayerNorm(width)]
            )
            for _ in range(6)
        )

    def forward(self, ids):
        x = self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        for qkv, out, up, down, first, second in self.layers:
            q, k, v = qkv(x).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v)
            x = first(x + out(attended.transpose(1, 2).flatten(2)))
            x = second(x + down(functional.gelu(up(x))))
        return x.mean(1)


def graphed(model, x):
    """Host to host, through pinned memory."""
    x, stream, graph = x.pin_memory(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            y = model(x.cuda()).cpu().pin_memory()
    with torch.cuda.graph(graph, stream=stream):
        y.copy_(model(x.cuda(non_blocking=True)), non_blocking=True)
    wait = torch.cuda.current_stream().synchronize
    return lambda kept=(x, y): (graph.replay(), wait())


@torch.no_grad()
def work(barrier, outcomes, number, seconds):
    torch.set_num_threads(1)
    with torch.device("cuda"):
        encoder, resnet = Encoder().half(), torchvision.models.resnet50().eval()
    resnet = fuse(resnet).half().to(memory_format=torch.channels_last)
    by_length = {n: graphed(encoder, torch.randint(30000, (1, n))) for n in set(SPREAD_LENGTHS)}
    image = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
    requests = {
        "minilm": [by_length[16]],
        "spread": [by_length[n] for n in SPREAD_LENGTHS],
        "resnet": [graphed(lambda x: resnet(x.permute(0, 3, 1, 2).half() / 255), image)],
    }
    for name, calls in requests.items():
        barrier.wait(120)
        if not number:
            outcomes.put((f"{name} alone", rate_of(calls, seconds / 4)))
        barrier.wait(120)
        outcomes.put((name, rate_of(calls, seconds, number)))
    barrier.wait(120)


def main():
    count, seconds = int(sys.argv[1]), float(sys.argv[2])
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    context = multiprocessing.get_context("fork")
    barrier, outcomes, rates = context.Barrier(count), context.Queue(), {}
    workers = [
        context.Process(target=work, args=(barrier, outcomes, number, seconds), daemon=True)
        for number in range(count)
    ]
    for worker in workers:
        worker.start()
    for _ in range(3 * (count + 1)):
        name, rate = outcomes.get(timeout=120)
        rates[name] = rates.get(name, 0) + rate
    for worker in workers:
        worker.join()
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
