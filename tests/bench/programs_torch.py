"""The baseline for small programs: PyTorch processes that replay CUDA graphs, host to host.

Arguments: processes, seconds. Prints a line once PyTorch is imported, touches the GPU only after a
line of input, and then prints JSON: each program's rate with all processes, and its median alone.
"""

import json
import multiprocessing
import statistics
import sys
import time

import torch
from programs import PROGRAMS, WEIGHTS


def graphed(program):
    """The number is a constant of the graph, which favours PyTorch."""
    weights = {name: torch.rand(shape, device="cuda") for name, shape in WEIGHTS.items()}
    x = torch.rand(1024).pin_memory()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            y = program(x.cuda(), 2.0, **weights).cpu().pin_memory()
    with torch.cuda.graph(graph, stream=stream):
        y.copy_(program(x.cuda(non_blocking=True), 2.0, **weights), non_blocking=True)
    wait = torch.cuda.current_stream().synchronize
    return lambda kept=(x, y, weights): (graph.replay(), wait())


def times(ask, seconds):
    spent, last = [], time.perf_counter()
    end = last + seconds
    while last < end:
        ask()
        spent.append(time.perf_counter() - last)
        last += spent[-1]
    return spent


@torch.no_grad()
def work(is_first, barrier, outcomes, seconds):
    torch.set_num_threads(1)
    figures = {}
    for name, (_, program) in PROGRAMS.items():
        ask = graphed(program)
        ask()
        barrier.wait(120)
        spent = times(ask, seconds)
        barrier.wait(120)
        alone = statistics.median(times(ask, seconds / 4)) if is_first else 0
        barrier.wait(120)
        figures[name] = len(spent) / sum(spent), alone
    outcomes.put(figures)


def main():
    count, seconds = int(sys.argv[1]), float(sys.argv[2])
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()
    args = context.Barrier(count), outcomes, seconds
    workers = [context.Process(target=work, args=(not i, *args), daemon=True) for i in range(count)]
    for worker in workers:
        worker.start()
    each = [outcomes.get(timeout=120) for _ in workers]
    for worker in workers:
        worker.join()
    summary = {}
    for name in PROGRAMS:
        rates, alone = zip(*(figures[name] for figures in each), strict=True)
        summary[name] = {"rate": sum(rates), "alone_us": max(alone) * 1e6}
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
