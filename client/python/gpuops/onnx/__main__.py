"""python -m gpuops.onnx model.onnx -o model.safetensors"""

import argparse
import sys

from .._errors import Error
from ._model import convert
from ._node import NARROW_LIMITS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m gpuops.onnx", description="Converts an ONNX model to a gpuops function."
    )
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("-o", "--output", required=True, help="the safetensors file to write")
    parser.add_argument(
        "--dtype", choices=NARROW_LIMITS, help="for f32 weights and the arithmetic between them"
    )
    options = parser.parse_args()
    try:
        convert(options.model, options.output, options.dtype)
    except (Error, OSError) as error:
        sys.exit(f"gpuops.onnx: {error}")


if __name__ == "__main__":
    main()
