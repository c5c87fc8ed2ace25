"""The baseline for search: PyTorch processes, each with a copy of the rows and a query at a time.

Arguments: processes, rows, width, k, seconds. Prints a line once PyTorch is imported, touches the
GPU only after a line of input, and then prints JSON.
"""

import json
import multiprocessing
import statistics
import sys
import time

import torch


def work(barrier, outcomes, row_count, width, k, seconds):
    rows = torch.randn(row_count, width, device="cuda", dtype=torch.half)
    query = torch.randn(1, width).half()

    def ask():
        return (query.cuda() @ rows.T).topk(k).indices.cpu()

    for _ in range(5):
        ask()
    barrier.wait(120)
    times = []
    start = last = time.perf_counter()
    while last < start + seconds:
        ask()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    outcomes.put((len(times) / (last - start), statistics.median(times)))
    barrier.wait(120)


def main():
    count, *sizes = map(int, sys.argv[1:5])
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()
    args = context.Barrier(count), outcomes, *sizes, float(sys.argv[5])
    workers = [context.Process(target=work, args=args, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    rates, medians = zip(*(outcomes.get(timeout=120) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    print(json.dumps({"rate": sum(rates), "p50_us": statistics.median(medians) * 1e6}))


if __name__ == "__main__":
    main()
