"""The baseline for small programs: PyTorch processes that replay CUDA graphs, host to host.

Arguments, as JSON: seconds, the programs' names, and numbers of processes. Prints a line once
PyTorch is imported, touches the GPU only after a line of input, and then prints JSON: for each
program, the rate and the median time with each number of processes.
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
def work(number, barrier, outcomes, seconds, names, counts):
    torch.set_num_threads(1)
    figures = {}
    for name in names:
        ask = graphed(PROGRAMS[name][1])
        ask()
        for count in counts:
            barrier.wait(120)
            if number < count:
                spent = times(ask, seconds)
                figures[name, count] = len(spent) / sum(spent), statistics.median(spent)
        barrier.wait(120)
    outcomes.put(figures)


def main():
    seconds, names, counts = map(json.loads, sys.argv[1:])
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()
    args = context.Barrier(max(counts)), outcomes, seconds, names, counts
    workers = [
        context.Process(target=work, args=(i, *args), daemon=True) for i in range(max(counts))
    ]
    for worker in workers:
        worker.start()
    each = [outcomes.get(timeout=120) for _ in workers]
    for worker in workers:
        worker.join()

    def summary(key):
        rates, medians = zip(*(figures[key] for figures in each if key in figures), strict=True)
        return {"rate": sum(rates), "p50_us": statistics.median(medians) * 1e6}

    print(json.dumps({name: [summary((name, count)) for count in counts] for name in names}))


if __name__ == "__main__":
    main()
