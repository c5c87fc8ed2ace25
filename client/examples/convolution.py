"""Blurs images with convolution.cu: it is compiled once, and its weights are set once."""

from pathlib import Path

import gpuops
import numpy as np
from numpy.typing import ArrayLike, NDArray

BLOCK = 16


class Convolution:
    def __init__(self, gpu: gpuops.Connection, weights: ArrayLike) -> None:
        module = gpu.module(Path(__file__).with_suffix(".cu"))
        module.set("weights", np.asarray(weights, np.float32))
        self.gpu = gpu
        self.along_rows = module.kernel("convolve_rows")
        self.along_columns = module.kernel("convolve_columns")

    def __call__(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        rows, columns = image.shape
        grid, block = (-(-columns // BLOCK), -(-rows // BLOCK)), (BLOCK, BLOCK)
        between, result = self.gpu.zeros(image.shape), np.empty(image.shape, np.float32)
        first = gpuops.In(image), between, rows, columns
        second = between, gpuops.Out(result), rows, columns
        passes = [
            self.along_rows.bind(*first, grid=grid, block=block),
            self.along_columns.bind(*second, grid=grid, block=block),
        ]
        self.gpu.sequence(passes)()
        return result


if __name__ == "__main__":
    dot = np.zeros((5, 5), np.float32)
    dot[2, 2] = 1
    print(Convolution(gpuops.connect(), [1, 4, 6, 4, 1])(dot))
