"""Two of the small programs from more and more processes, beside as many under MPS."""

from rows_programs import measure_ours, measure_torch
from timing import row

NAMES = "softmax", "perceptron"
COUNTS = 1, 2, 4, 8, 12, 16, 24, 32
PEER = "PyTorch's graphs under MPS"


def draw(path, ours, theirs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = figure.subplots(1, len(NAMES), sharey=True)
    for panel, name in zip(panels, NAMES, strict=True):
        for label, reports, style in ("gpuops", ours[name], "o-"), (PEER, theirs[name], "s--"):
            panel.plot(COUNTS, [report["rate"] / 1000 for report in reports], style, label=label)
        panel.set(title=f"{name} of 4 KiB", xlabel="processes")
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="thousand requests a second", ylim=(0, None))
    panels[-1].legend()
    figure.savefig(path)


def rows(options):
    seconds = 0.1 if options.quick else 0.3
    theirs = measure_torch(seconds, NAMES, COUNTS)
    ours = dict(measure_ours(seconds, NAMES, COUNTS))
    for name in NAMES:
        for count, our, their in zip(COUNTS, ours[name], theirs[name], strict=True):
            yield row(f"{name}, processes: {count}", "req/s", our["rate"], PEER, their["rate"])
    if options.plot:
        draw(options.plot, ours, theirs)
