"""Running sums with the three kernels of scan.cu: one compilation, and one job for each scan."""

from pathlib import Path

import gpuops
import numpy as np
from numpy.typing import NDArray

BLOCK = 256


class Scan:
    def __init__(self, gpu: gpuops.Connection) -> None:
        module = gpu.module(Path(__file__).with_suffix(".cu"))
        self.gpu = gpu
        self.kernels = [
            module.kernel(name) for name in ("scan_blocks", "scan_totals", "add_totals")
        ]

    def __call__(self, x: NDArray[np.int32]) -> NDArray[np.int32]:
        scan_blocks, scan_totals, add_totals = self.kernels
        blocks = max(1, -(-len(x) // BLOCK))
        sums, totals = np.empty(len(x), np.int32), self.gpu.zeros(blocks, "i32")
        whole = gpuops.In(x), gpuops.Out(sums), totals, len(x)
        launches = [
            scan_blocks.bind(*whole, grid=blocks, block=BLOCK),
            scan_totals.bind(totals, blocks, grid=1, block=BLOCK),
            add_totals.bind(sums, totals, len(x), grid=blocks, block=BLOCK),
        ]
        self.gpu.sequence(launches)()
        return sums


if __name__ == "__main__":
    print(Scan(gpuops.connect())(np.arange(1, 1001, dtype=np.int32))[[0, 1, 2, -1]])
