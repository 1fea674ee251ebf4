"""Benchmark results as text. The tables are Markdown, so that they can be pasted into a document."""

from collections.abc import Sequence
from typing import Any

from jitnet.benchmarks.train.run import ASIDES

_LEGEND = "the median, ± half the distance between the quartiles"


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


def _verdict(results: dict[str, Any], rivals: str = "PyTorch (torch), or JAX (jax and optax)") -> str:
    if results["geometric_mean"] is None:
        return f"No rival was timed. To compare, install {rivals}."
    return f"Geometric mean of the speed-ups: {_ratio(results['geometric_mean'])}"


def training_table(results: dict[str, Any], *, with_models: bool = False) -> str:
    workloads = results["workloads"]
    engines = _engines(workloads)
    rows = [["Workload", *engines, "Speed-up", "GFLOP/s", "Share of peak"]]
    for name, result in workloads.items():
        cells = [
            _with_spread(each["step_ms"])
            + (f" ({each['variant'].removesuffix(', compile')})" if engine != "jitnet" else "")
            if (each := result["engines"].get(engine))
            else ""
            for engine in engines
        ]
        gflops, peak = result["gflops"], result["peak_gflops"]
        share = f"{gflops / peak:.0%} of {peak:.0f}" if peak else ""
        label = f"{name}: {result['model']}; batch {result['batch']}" if with_models else name
        rows.append([label, *cells, _ratio(result["speedup"]), _number(gflops), share])
    parts = [_heading(results), f"Milliseconds a step: {_LEGEND}", _markdown(rows), _verdict(results)]
    return "\n\n".join([*parts, *_asides(workloads), *_starts(workloads), *_profiles(workloads)])


def _engines(workloads: dict[str, Any]) -> list[str]:
    """Not every one can run every workload."""
    return list(dict.fromkeys(engine for result in workloads.values() for engine in result["engines"]))


def _asides(workloads: dict[str, Any]) -> list[str]:
    rows = [
        [name, f"{engine}, {variant}", _with_spread(timing), _ratio(timing["median"] / usual)]
        for name, result in workloads.items()
        for usual in [result["engines"]["jitnet"]["step_ms"]["median"]]
        for engine, each in result["engines"].items()
        for variant, timing in each["variants"].items()
        if variant.endswith(ASIDES)
    ]
    return [_markdown([["Workload", "Variant", "Step", "Of jitnet's usual time"], *rows])] if rows else []


def _starts(workloads: dict[str, Any]) -> list[str]:
    engines, first = _engines(workloads), next(iter(workloads.values()))["engines"]["jitnet"]
    more = {"cold_startup_seconds": "jitnet, empty cache", "numba_startup_seconds": "Numba alone"}
    more = {key: title for key, title in more.items() if key in first}
    rows = [["Workload", *engines, *more.values()]]
    for name, result in workloads.items():
        seconds = [result["engines"].get(engine, {}).get("startup_seconds") for engine in engines]
        seconds += [result["engines"]["jitnet"][key] for key in more]
        rows.append([name, *(f"{each:.1f}" if each else "" for each in seconds)])
    return ["Seconds from the start of the process to the end of the first step", _markdown(rows)]


def _profiles(workloads: dict[str, Any]) -> list[str]:
    parts = []
    for name, result in workloads.items():
        if calls := result.get("profile"):
            rows = [["Layer", "Kernel", "µs", "Share", "GFLOP/s", "GB/s"]]
            total = sum(call["us"] for call in calls)
            for call in calls:
                rates = (_number(call[key]) if call[key] else "" for key in ("gflops", "gb_per_s"))
                rows.append([call["layer"], call["kernel"], f"{call['us']:,.1f}", f"{call['us'] / total:.1%}", *rates])
            parts += [f"One step of {name}, in the order of its plan", _markdown(rows)]
    return parts


def prediction_table(results: dict[str, Any]) -> str:
    rows = [["Model", *next(iter(results["models"].values()))["call_us"], "Speed-up"]]
    for name, each in results["models"].items():
        rows.append([name, *map(_with_spread, each["call_us"].values()), _ratio(each["speedup"])])
    verdict = _verdict(results, "onnx and onnxruntime")
    return "\n\n".join([_heading(results), f"Microseconds a call: {_LEGEND}", _markdown(rows), verdict])


def accelerated_table(results: dict[str, Any]) -> str:
    rows = [["Workload", "With accelerate", "Without", "Speed-up"]]
    for name, each in results["workloads"].items():
        rows.append([name, *map(_with_spread, each["step_ms"].values()), _ratio(each["speedup"])])
    return "\n\n".join([_heading(results), f"Milliseconds a step: {_LEGEND}", _markdown(rows), _verdict(results)])


def scaling_table(results: dict[str, Any]) -> str:
    rows = [["Workload", "Threads", "Step", "Speed-up"]]
    for name, points in results["workloads"].items():
        for each in points:
            rows.append([name, str(each["threads"]), _with_spread(each["step_ms"]), _ratio(each["speedup"])])
    return "\n\n".join([_heading(results), f"Milliseconds a step: {_LEGEND}", _markdown(rows)])


def memory_table(results: dict[str, Any]) -> str:
    rows = [["Workload", "Engine", "Loaded", "Peak", "Added by training", f"Growth in epochs 3 to {results['epochs']}"]]
    for name, engines in results["workloads"].items():
        for engine, each in engines.items():
            sizes = (each["loaded"], each["peak"], each["peak"] - each["loaded"], each["late"] - each["early"])
            rows.append([name, engine, *(f"{size / 1e6:.1f}" for size in sizes)])
    return "\n\n".join([_heading(results), "Resident memory in MB", _markdown(rows)])


def race_table(results: dict[str, Any]) -> str:
    rows = [["Engine", "Seconds", "Epochs", "Test accuracy"]]
    for engine, runs in results["engines"].items():
        forms = {"seconds": ".1f", "epochs": "d", "accuracy": ".2%"}
        rows.append([engine, *(", ".join(format(run[key], form) for run in runs) for key, form in forms.items())])
    legend = f"From the start of the process to {results['goal']:.0%}, once for each seed"
    return "\n\n".join([_heading(results), legend, _markdown(rows)])


def ranks_table(results: dict[str, Any]) -> str:
    names = {
        "all": f"A step on {results['ranks']} ranks",
        "one": "A step on one rank",
        "sum": f"Adding up the gradient, {results['gradient_bytes'] / 1e6:.2f} MB",
    }
    rows = [[names.get(key, f"A step on one rank, {key}"), _with_spread(each)] for key, each in results["ms"].items()]
    verdict = f"Speed-up: {_ratio(results['speedup'])}"
    return "\n\n".join([_heading(results), f"Milliseconds: {_LEGEND}", _markdown([["What", "Time"], *rows]), verdict])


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
    legend = f"Microseconds: {_LEGEND}. A speed-up is of both passes together."
    return "\n\n".join([_heading(results), legend, _markdown(rows), _verdict(results)])


def online_table(results: dict[str, Any]) -> str:
    rows = [["Cell", "jitnet", "NumPy", "Speed-up"]]
    rows += [
        [cell, *map(_with_spread, each["step_us"].values()), _ratio(each["speedup"])]
        for cell, each in results["cells"].items()
    ]
    parts = [
        _heading(results),
        f"Microseconds a step: {_LEGEND}",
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
    legend = f"Milliseconds a fit: {_LEGEND}"
    return "\n\n".join([_heading(results), legend, _markdown(rows), _verdict(results)])


def trees_table(results: dict[str, Any]) -> str:
    engines = ["jitnet", *results["ratios"]]
    rows = [["Table", "Rows", *(f"{engine}'s error" for engine in engines), *(f"{engine}, s" for engine in engines)]]
    for table in results["tables"].values():
        metrics = [_number(table["engines"][engine][key]) for key in ("error", "seconds") for engine in engines]
        rows.append([table["name"], f"{table['rows']:,}", *metrics])
    verdicts = [
        f"jitnet's error is {ratios['error']:.3f} of {rival}'s, in {ratios['seconds']:.2f} times its time"
        for rival, ratios in results["ratios"].items()
    ]
    legend = (
        f"The RMSE, or the root of the Brier score, on a fifth of the rows: the mean of {results['splits']} split(s)"
    )
    verdict = "\n".join(verdicts) or "No rival was run. To compare, install lightgbm or catboost."
    return "\n\n".join([_heading(results), legend, _markdown(rows), verdict])


def embedding_table(results: dict[str, Any]) -> str:
    rows = [["Engine", "Texts a second", "Speed-up", "One text, ms", "Speed-up", "Cosine: mean, least", "Start, s"]]
    for engine, each in results["engines"].items():
        low, high = (1e3 * results["texts"] / time for time in each["all_ms"]["quartiles"][::-1])
        speed = {"median": 1e3 * results["texts"] / each["all_ms"]["median"], "quartiles": [low, high]}
        cosines = f"{each['cosine']['mean']:.4f}, {each['cosine']['least']:.4f}" if "int8" in engine else ""
        start = _number(each["start_seconds"]) if "start_seconds" in each else ""
        times = _with_spread(speed), _ratio(each.get("all_speedup")), _with_spread(each["one_ms"])
        rows.append([engine, *times, _ratio(each.get("one_speedup")), cosines, start])
    legend = (
        f"{results['model']} on {results['texts']:,} texts of {results['tokens']:,} tokens: {_LEGEND}. A speed-up is "
        "over the fastest rival in the same precision, and a cosine is to float32."
    )
    return "\n\n".join([_heading(results), legend, _markdown(rows)])


def forecasts_table(results: dict[str, Any]) -> str:
    engines, names = results["engines"], ("mase", "smape", "rmsse", "total", "coverage", "seconds")
    rows = [["Engine", "MASE", "sMAPE", "RMSSE", "Total, of the true one", "In the 80% band", "Seconds", "Refused"]]
    for engine, each in engines.items():
        rows.append(
            [engine, *("" if each[name] is None else _number(each[name]) for name in names), str(each["refused"])]
        )
    legend = (
        f"The last {results['steps']} step(s) of {results['series']:,} series, with a season of {results['season']}"
    )
    own, rival = (engines.get(name, {}).get("mase") for name in ("jitnet", "AutoETS"))
    verdict = f"jitnet's MASE is {own / rival:.3f} of AutoETS's." if own and rival else ""
    if "AutoETS" not in engines:
        verdict = "No rival was run. To compare, install statsforecast."
    return "\n\n".join([_heading(results), legend, _markdown(rows), verdict]).strip()
