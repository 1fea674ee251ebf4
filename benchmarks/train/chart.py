"""Training speeds as pictures: of each engine, and against the number of threads."""

from typing import Any

import numpy as np

from jitnet.runs.report.charts import as_svg


def training_chart(results: dict[str, Any]) -> str:
    """Steps a second, with the fastest rival's as 1."""
    workloads = results["workloads"]
    engines = list(next(iter(workloads.values()))["engines"])
    times = np.array(
        [[each["step_ms"]["median"] for each in result["engines"].values()] for result in workloads.values()]
    )
    speeds = times[:, min(1, len(engines) - 1) :].min(1, keepdims=True) / times

    def draw(axes: Any) -> None:
        places, width = np.arange(len(workloads)), 0.8 / len(engines)
        for index, (engine, colour) in enumerate(
            zip(engines, ("#1f6fb2", "#666666", "#999999", "#cccccc"), strict=False)
        ):
            bars = axes.bar(places + index * width, speeds[:, index], width, label=engine, color=colour)
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.set_xticks(places + 0.4 - width / 2, list(workloads))
        axes.set(ylabel="training speed (the fastest rival is 1)")
        axes.legend(frameon=False)

    return as_svg(draw, 1 + len(workloads))


def scaling_chart(results: dict[str, Any]) -> str:
    def draw(axes: Any) -> None:
        for name, points in results["workloads"].items():
            counts = [point["threads"] for point in points]
            axes.plot(counts, [point["speedup"] for point in points], marker="o", label=name)
        axes.plot(counts, counts, color="#999999", linestyle="dashed", label="in proportion")
        axes.set(xscale="log", yscale="log")
        axes.minorticks_off()
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(counts, list(map(str, counts)))
        axes.set(xlabel="threads", ylabel="training speed (one thread is 1)")
        axes.legend(frameon=False, fontsize=7, ncols=2)

    return as_svg(draw, 6)
