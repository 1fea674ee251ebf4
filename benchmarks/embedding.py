"""`jitnet bench embed`: from raw texts to embeddings, beside PyTorch and onnxruntime.

The rivals get the texts sorted by length, 32 at a time, as sentence-transformers would give them.
"""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine, is_installed
from jitnet.benchmarks.harness.processes import Process

import jitnet as jn
from jitnet.core.errors import StateError
from jitnet.pretrained.hub import ModelFiles

SHORT_TEXT = "How do I change the address that is shown on my card?"
_RIVALS_BATCH, _TEXTS, _TURN_SECONDS = 32, 384, 0.3
_WORDS = (
    "the a of to and in that it is was for on with as his her they we not but what when which there their said would "
    "could people water number little because through before another against between important government question "
    "morning evening journey remember thunderstorm unbelievable photosynthesis grandmother's overwhelmingly , . ?"
)
_FIRST_EMBEDDING = """
import sys, jitnet as jn
jn.load_encoder(sys.argv[1], precision=sys.argv[2]).encode(sys.argv[3])
print(flush=True)
"""


def made_up_texts() -> list[str]:
    """Their lengths are log-normal, as those of sentences and messages tend to be."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(_WORDS.split(), int(count) + 1)) for count in rng.lognormal(3, 0.9, _TEXTS)]


class Engine:
    def load(self, engine: str, model: str, onnx_file: str | None, threads: int) -> None:
        encoder = jn.load_encoder(model, precision="int8" if engine == "jitnet int8" else "full")
        self._encode: Callable[[Sequence[str]], np.ndarray] = functools.partial(encoder.encode, progress=False)
        if not engine.startswith("jitnet"):
            self._tokenizer, self._encode = encoder._tokenizer, self._in_sorted_batches
            self._tokenizer.enable_padding()
            self._run = _onnxruntime(onnx_file, threads) if onnx_file else _pytorch(model, threads)

    def _in_sorted_batches(self, texts: Sequence[str]) -> np.ndarray:
        order, rows = np.argsort([-len(text) for text in texts]), []
        for first in range(0, len(texts), _RIVALS_BATCH):
            encodings = self._tokenizer.encode_batch_fast([texts[i] for i in order[first : first + _RIVALS_BATCH]])
            ids, mask = (np.array([getattr(each, name) for each in encodings]) for name in ("ids", "attention_mask"))
            sums = (mask[:, None].astype(np.float32) @ self._run(ids, mask))[:, 0]
            rows.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(rows)[np.argsort(order)]

    def answer(self, texts: Sequence[str]) -> np.ndarray:
        return self._encode(texts)

    def time(self, texts: Sequence[str]) -> float:
        """In milliseconds."""
        if len(texts) == 1:
            return turns.microseconds(functools.partial(self._encode, texts), _TURN_SECONDS) / 1e3
        began = time.perf_counter()
        self._encode(texts)
        return 1e3 * (time.perf_counter() - began)


def _onnxruntime(path: str, threads: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda ids, mask: session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]


def _pytorch(model: str, threads: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    module = torch.inference_mode()(transformers.AutoModel.from_pretrained(model).eval())
    return lambda ids, mask: module(torch.from_numpy(ids), torch.from_numpy(mask)).last_hidden_state.numpy()


def _seconds_to_first_embedding(model: str, precision: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-P", "-c", _FIRST_EMBEDDING, model, precision, SHORT_TEXT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        if not (child.stdout and child.stdout.readline()):
            raise StateError("The process that was to time the start failed.")
        return time.perf_counter() - began


def run(
    model: str, onnx: str | None, texts: Sequence[str], threads: int, rounds: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """`onnx` names the same model's export, with onnx/model.onnx and onnx/model_quantized.onnx."""
    engines: dict[str, str | None] = {"jitnet": None, "jitnet int8": None}
    if is_installed("torch", "transformers"):
        engines["PyTorch"] = None
    if onnx and is_installed("onnxruntime"):
        for engine, file in (("onnxruntime", "model.onnx"), ("onnxruntime int8", "model_quantized.onnx")):
            engines[engine] = str(ModelFiles(onnx).path(f"onnx/{file}"))
    tokens = sum(len(ids) for ids in jn.load_encoder(model).tokenize(texts))
    results: dict[str, dict[str, Any]] = {}
    answers: dict[str, np.ndarray] = {}
    with contextlib.ExitStack() as stack:
        processes = {engine: stack.enter_context(Process("embedding", threads)) for engine in engines}
        for engine, process in processes.items():
            say(f"Loading {engine}")
            process.call("load", engine, model, engines[engine], threads)
            answer = process.call("answer", texts)
            answers[engine] = answer / np.linalg.norm(answer, axis=1, keepdims=True)
            cosines = (answers[engine] * answers["jitnet"]).sum(1)
            if "int8" not in engine and cosines.min() < 0.9999:
                raise StateError(
                    f"{engine} gives other embeddings than jitnet. The rivals need a model with mean pooling."
                )
            results[engine] = {"cosine": {"mean": float(cosines.mean()), "least": float(cosines.min())}}
        for key, given in (("all_ms", texts), ("one_ms", [SHORT_TEXT])):
            say(f"Timing {len(given):,} text(s)")
            contestants = {engine: functools.partial(each.call, "time", given) for engine, each in processes.items()}
            for engine, times in turns.take_turns(contestants, rounds).items():
                results[engine][key] = turns.summarize(times)
    for engine, precision in (("jitnet", "full"), ("jitnet int8", "int8")):
        rivals = [
            each for name, each in results.items() if "jitnet" not in name and ("int8" in name) == ("int8" in engine)
        ]
        own = results[engine]
        for key in ("all", "one"):
            fastest = min((each[f"{key}_ms"]["median"] for each in rivals), default=None)
            own[f"{key}_speedup"] = fastest and fastest / own[f"{key}_ms"]["median"]
        own["start_seconds"] = float(
            np.median([_seconds_to_first_embedding(model, precision) for _ in range(min(3, rounds))])
        )
    return {
        "machine": describe_machine(threads),
        "model": model,
        "texts": len(texts),
        "tokens": tokens,
        "engines": results,
    }
