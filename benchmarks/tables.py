"""Benchmark results as text. The tables are Markdown, so that they can be pasted into a document."""

from collections.abc import Sequence
from typing import Any


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _with_spread(timing: dict[str, Any] | None) -> str:
    if timing is None:
        return ""
    low, high = timing["quartiles"]
    return f"{_number(timing['median'])} ±{(high - low) / 2 / timing['median']:.0%}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f} ×"


def _heading(results: dict[str, Any]) -> str:
    machine = results["machine"]
    if machine.get("device") == "cuda":
        return (
            f"{machine['gpu']}. PyTorch has its default TF32: on in convolutions and recurrent layers. jitnet has none."
        )
    return (
        f"{machine['cpu']}, {machine['vector width']}; {machine['threads']} thread(s) on {machine['threading layer']}"
    )


def _verdict(results: dict[str, Any]) -> str:
    if results["geometric_mean"] is None:
        return "No rival was timed. To compare, install PyTorch (torch), or JAX (jax and optax)."
    return f"Geometric mean of the speed-ups: {_ratio(results['geometric_mean'])}"


def training_table(results: dict[str, Any]) -> str:
    workloads = results["workloads"]
    engines = list(next(iter(workloads.values()))["engines"])
    has_cold = all("cold_startup_seconds" in each["engines"]["jitnet"] for each in workloads.values())
    steps, starts = [["Workload", *engines, "Speed-up"]], [["Workload", *engines, *["jitnet, empty cache"] * has_cold]]
    for name, result in workloads.items():
        own = result["engines"]
        cells = [
            _with_spread(each["step_ms"]) + f" ({each['variant']})" * (engine != "jitnet")
            for engine, each in own.items()
        ]
        steps.append([name, *cells, _ratio(result["speedup"])])
        seconds = [each["startup_seconds"] for each in own.values()]
        seconds += [own["jitnet"]["cold_startup_seconds"]] if has_cold else []
        starts.append([name, *(f"{each:.1f}" for each in seconds)])
    return "\n\n".join(
        [
            _heading(results),
            "Milliseconds a step: the median, ± half the distance between the quartiles",
            _markdown(steps),
            _verdict(results),
            "Seconds from the start of the process to the end of the first step",
            _markdown(starts),
        ]
    )


def pieces_table(results: dict[str, Any]) -> str:
    rows = [
        ["Piece", "Device", "Forward or step", "Backward", "PyTorch forward or step", "PyTorch backward", "Speed-up"]
    ]
    for name, result in results["pieces"].items():
        cells = [
            _with_spread(result.get(engine, {}).get(part))
            for engine in ("jitnet", "PyTorch")
            for part in ("forward_us", "backward_us")
        ]
        rows.append([name, result["device"], *cells, _ratio(result["speedup"])])
    legend = (
        "Microseconds: the median, ± half the distance between the quartiles. A speed-up is of both passes together."
    )
    return "\n\n".join([_heading(results), legend, _markdown(rows), _verdict(results)])


def online_table(results: dict[str, Any]) -> str:
    rows = [["Cell", "jitnet", "NumPy", "Speed-up"]]
    rows += [
        [cell, *map(_with_spread, each["step_us"].values()), _ratio(each["speedup"])]
        for cell, each in results["cells"].items()
    ]
    parts = [
        _heading(results),
        "Microseconds a step: the median, ± half the distance between the quartiles",
        _markdown(rows),
    ]
    if (memory := results["memory"]) and all(sizes := memory["resident_bytes"]):
        parts.append(
            f"Resident memory of {memory['cell']}: {sizes[0] / 1e6:.1f} MB before {memory['steps']:,} steps, "
            f"{sizes[-1] / 1e6:.1f} MB after"
        )
    return "\n\n".join(parts)


def estimators_table(results: dict[str, Any]) -> str:
    rows = [["Task, data", "jitnet", "scikit-learn", "Speed-up", "Training scores"]]
    for name, each in results["tasks"].items():
        scores = " and ".join(f"{score:.3f}" for score in each["scores"])
        rows.append([name, *map(_with_spread, each["fit_ms"].values()), _ratio(each["speedup"]), scores])
    legend = "Milliseconds a fit: the median, ± half the distance between the quartiles"
    return "\n\n".join([_heading(results), legend, _markdown(rows), _verdict(results)])
