"""`jn.load_encoder`: a published text encoder, from raw texts to embeddings or logits."""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, FileFormatError, StateError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.core.threads import get_threads
from jitnet.engine.rounding import checked_precision
from jitnet.ir.nodes import Input
from jitnet.networks.graph import Graph
from jitnet.networks.internals import Attachments, internals_of
from jitnet.networks.limits import from_stored_values
from jitnet.networks.loading import attachments_in, damage_explained
from jitnet.pretrained.bert import IS_POOLED, POSITION, SEGMENT, TOKEN, Architecture, Bert
from jitnet.pretrained.heads import Head, Step, pool, pool_one
from jitnet.pretrained.hub import ModelFiles
from jitnet.pretrained.published import Settings, read_published, require_tokenizers
from jitnet.storage.archive import read_archive
from jitnet.storage.files import PathLike

Text = str | Sequence[str]  # one, or a pair
_TEXTS_AT_ONCE = 512  # that are tokenized
_TOKENS_FOR_A_THREAD = 1024  # in a batch


class Encoder:
    """A text encoder with its tokenizer. `jitnet.load_encoder` makes one.

    Attributes:
        precision: Of the products in `encode`.
        labels: A classifier's names for its outputs, and otherwise None.
    """

    def __init__(self, settings: Settings, tokenizer: Any, weights: Mapping[str, np.ndarray], precision: str) -> None:
        self.precision = checked_precision(precision, np.dtype(np.float32), "cpu")
        self._settings, self._tokenizer, self.labels = settings, tokenizer, settings.labels
        self._net: Graph | None = None
        tokenizer.no_padding()
        self.max_length = settings.max_length
        self._bert, self._head = Bert(settings.architecture), Head(settings.head)
        for block in self._bert.blocks if settings.adapters else ():
            block.add_adapters(*settings.adapters or ())
        pooled = Input((settings.architecture.width * len(settings.poolings),))
        self._packed, self._after_pooling = self._packed_network(), Graph(pooled, self._head(pooled), seed=0)
        for net, prefix in ((self._packed, "bert."), (self._after_pooling, "head.")):
            net.load_state_dict({key: array for key, array in weights.items() if key.startswith(prefix)})

    def _packed_network(self, seed: int = 0) -> Graph:
        ids, offsets = Input((4,), "int64"), Input((1,))
        return Graph([ids, offsets], self._bert(ids, offsets), seed=seed)

    @property
    def net(self) -> Graph:
        """The network for the arrays of `tokenize`. It shares its weights with `encode`, so training changes both."""
        self._net = self._net or self._padded_network()
        return self._net

    def _padded_network(self) -> Graph:
        ids = Input((None, 4), "int64")
        x, is_pooled = self._bert(ids), ops.astype(ids[..., IS_POOLED:], "float32")
        pooled = ops.concatenate([pool(mode, x, is_pooled) for mode in self._settings.poolings], 1)
        net = Graph(ids, self._head(pooled), seed=0, name="encoder")
        internals_of(net).links = ["softmax" if len(self.labels or ()) > 1 else None]
        return net

    @property
    def width(self) -> int:
        """The number of values for each text."""
        return self._after_pooling.output_shape[0]

    @property
    def prompts(self) -> dict[str, str]:
        """The model's own prompts by name, such as "query". Those that are added to it are saved too."""
        return self._settings.prompts

    @property
    def max_length(self) -> int:
        """The most tokens of a text, including the special ones. It may be set, up to what the model has room for."""
        return self._settings.max_length

    @max_length.setter
    def max_length(self, length: int) -> None:
        padding = self._settings.padding_token
        room = self._settings.architecture.positions - (0 if padding is None else padding + 1)
        if checks.integer("max_length", length, self._tokenizer.num_special_tokens_to_add(True) + 2) > room:
            raise ArgumentError(f"max_length can be at most {room} for this model, got {length}.")
        self._settings.max_length = int(length)
        self._tokenizer.enable_truncation(int(length))

    def add_adapters(self, rank: int = 8, alpha: float | None = None, *, seed: int = 0) -> Self:
        """Freeze the transformer and give it low-rank adapters (LoRA), scaled by alpha / rank. alpha is 2 × rank.

        `net` is a new network afterwards. The adapters start at zero, so results stay the same until it is trained.
        """
        if self._settings.adapters:
            raise StateError("This encoder has adapters already.")
        rank, seed = checks.integer("rank", rank), checks.integer("seed", seed, 0)
        self._settings.adapters = rank, 2.0 * rank if alpha is None else checks.positive("alpha", alpha)
        self._packed.freeze()
        for block in self._bert.blocks:
            block.add_adapters(*self._settings.adapters)
        self._packed = self._packed_network(seed)
        self._net = None
        return self

    # Running

    def tokenize(
        self, texts: Iterable[Text], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[np.ndarray]:
        """Inputs for `net`: an array for each text, with each token's ID, segment, position, and 1 if it is pooled."""
        arrays, cut = self._tokenize(_listed(texts), self._prompt(prompt, prompt_name))
        self._warn_of_cut(cut, len(arrays))
        return arrays

    def encode(
        self, texts: str | Iterable[Text], *, prompt: str | None = None, prompt_name: str | None = None,
        progress: bool = True,
    ) -> np.ndarray:  # fmt: skip
        """A row for each text, or pair of texts: its embedding, or a classifier's logits. One str gives one vector.

        A warning counts the texts that were cut to `max_length`. On a terminal, a long call shows its `progress`.
        """
        given, done, cut = _listed(texts), 0, 0
        result = np.empty((len(given), self.width), np.float32)
        with progress_bar(len(given) if progress else 0) as advance:
            for rows, cut_here in self._in_batches(given, self._prompt(prompt, prompt_name)):
                result[done : done + len(rows)] = rows
                done, cut = done + len(rows), cut + cut_here
                advance(len(rows))
        self._warn_of_cut(cut, done)
        return result[0] if isinstance(texts, str) else result

    def _in_batches(self, texts: Iterable[Text], prompt: str) -> Iterator[tuple[np.ndarray, int]]:
        """The results for one batch after another, each with the number of texts that were cut since the last."""
        most, remaining = max(_TOKENS_FOR_A_THREAD * max(2, get_threads()), self.max_length), iter(texts)
        batch, tokens, cut = list[np.ndarray](), 0, 0
        while part := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
            arrays, cut_here = self._tokenize(part, prompt)
            cut += cut_here
            for ids in arrays:
                if tokens + len(ids) > most:
                    yield self._run(batch), cut
                    batch, tokens, cut = [], 0, 0
                batch.append(ids)
                tokens += len(ids)
        if batch:
            yield self._run(batch), cut

    def _run(self, batch: list[np.ndarray]) -> np.ndarray:
        ids, lengths = np.concatenate(batch), np.array([len(each) for each in batch])
        ends = np.cumsum(lengths)
        offsets = np.arange(len(ids)) - np.repeat(ends - lengths, lengths)
        x = self._packed.predict([ids, offsets[:, None]], batch_size=len(ids), precision=self.precision)
        firsts = ends - np.add.reduceat(ids[:, IS_POOLED], ends - lengths)
        pooled = [
            [pool_one(mode, x[a:b]) for mode in self._settings.poolings] for a, b in zip(firsts, ends, strict=True)
        ]
        return self._after_pooling.predict(np.reshape(pooled, (len(batch), -1)), precision=self.precision)

    def _prompt(self, prompt: str | None = None, name: str | None = None) -> str:
        """What goes before each text, for these arguments of `encode`."""
        if not isinstance(prompt, str | None):
            raise ArgumentTypeError(f"prompt must be a str, got {prompt!r}.")
        if name is None:
            return self._settings.default_prompt if prompt is None else _valid_text("prompt", prompt)
        if prompt is not None:
            raise ArgumentError("Give a prompt or the name of one, not both.")
        if name not in self.prompts:
            hint = suggest(name, self.prompts) if self.prompts else "It has none, so give the prompt's text instead."
            raise UnknownNameError(f"The model has no prompt named {name!r}. {hint}")
        return self.prompts[name]

    def _tokenize(self, texts: Sequence[Text], prompt: str) -> tuple[list[np.ndarray], int]:
        """The arrays, and how many of the texts were cut."""
        given = [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]
        encodings, padding = self._tokenizer.encode_batch_fast(given), self._settings.padding_token
        skipped = len(self._tokenizer.encode(prompt)) - 1 if prompt and not self._settings.pools_prompt else 0
        arrays = []
        for each in encodings:
            ids = np.ones((len(each), 4), np.int64)
            ids[:, TOKEN], ids[: min(skipped, len(ids) - 1), IS_POOLED] = each.ids, 0
            ids[:, SEGMENT] = each.type_ids if self._settings.architecture.segments > 1 else 0
            if padding is None:
                ids[:, POSITION] = np.arange(len(ids))
            else:
                counts = ids[:, TOKEN] != padding
                ids[:, POSITION] = np.cumsum(counts) * counts + padding
            arrays.append(ids)
        return arrays, sum(len(each) == self.max_length and bool(each.overflowing) for each in encodings)

    def _describe_cut(self, cut: int, count: int) -> str:
        return f"{cut:,} of {count:,} texts had more than the model's {self.max_length} tokens, and were cut."

    def _warn_of_cut(self, cut: int, count: int) -> None:
        if cut:
            warnings.warn(self._describe_cut(cut, count), stacklevel=3)

    # Files

    def _attachments(self) -> dict[str, np.ndarray]:
        texts = {"settings": json.dumps(dataclasses.asdict(self._settings)), "tokenizer": self._tokenizer.to_str()}
        return {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}

    def _as_arrays(self) -> dict[str, np.ndarray]:
        """All that `from_arrays` needs."""
        return self._packed.state_dict() | self._after_pooling.state_dict() | self._attachments()

    def save(self, path: PathLike, *, precision: str = "full") -> None:
        """Write the weights, the tokenizer and the settings to one file, which `jitnet.load_encoder` reads."""
        internals_of(self.net).attachments = Attachments(self._attachments())
        self.net.save(path, precision=precision)

    def __reduce__(self) -> tuple[Any, ...]:
        frozen = [key for key, parameter in internals_of(self.net).parameters.items() if parameter.frozen]
        return from_arrays, (self._as_arrays(), self.precision, frozen)


def _listed(texts: Any) -> list[Text]:
    if isinstance(texts, str):
        texts = [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | bytes) or hasattr(texts, "columns"):
        raise ArgumentTypeError(f"Expected texts, such as a list of str, got {type(texts).__name__}.")
    listed = list(texts)
    for index, text in enumerate(listed):
        parts = text if isinstance(text, list | tuple | np.ndarray) and len(text) == 2 else [text]
        if not all(isinstance(part, str) for part in parts):
            raise ArgumentTypeError(f"texts[{index}] must be a str or a pair of them, got {repr(text)[:60]}.")
        _valid_text(f"texts[{index}]", "".join(parts))
    return listed


def _valid_text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode: {error}.") from None
    return text


@contextlib.contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the number of texts just done. A terminal shows a bar, unless they are few."""
    if (total is not None and total < 100) or not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task("Encoding", total=total))


def from_arrays(arrays: Mapping[str, np.ndarray], precision: str = "full", frozen: Sequence[str] = ()) -> Encoder:
    tokenizers, given = require_tokenizers(), json.loads(arrays["settings"].tobytes())
    parts = {"architecture": Architecture(**given["architecture"]), "head": [Step(**each) for each in given["head"]]}
    settings = Settings(**given | parts)
    if settings.architecture.depth > len(arrays):
        raise FileFormatError("it has fewer blocks than its settings say")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(arrays["tokenizer"].tobytes())
    except Exception as error:  # the library raises nothing more specific
        raise FileFormatError(f"its tokenizer is damaged ({error})") from None
    with from_stored_values(sum(array.size for array in arrays.values())):
        encoder = Encoder(settings, tokenizer, arrays, precision)
    if frozen:
        internals = internals_of(encoder.net)
        internals.store.set_frozen([internals.parameters[key] for key in frozen], True)
    return encoder


def load_encoder(name_or_folder: PathLike, *, precision: str = "full") -> Encoder:
    """A BERT, RoBERTa or DistilBERT model, with its own pooling or its classification head. It needs no PyTorch.

    Args:
        name_or_folder: A name on the Hugging Face Hub, such as "sentence-transformers/all-MiniLM-L6-v2", which is
            downloaded once; a folder with such a model's files; or a file that `Encoder.save` wrote.
        precision: "full", "bf16" or "int8", for the products in `encode`.
    """
    checked_precision(precision, np.dtype(np.float32), "cpu")
    require_tokenizers()
    if not isinstance(name_or_folder, str | Path):
        raise ArgumentTypeError(f"Expected a model's name or its folder, got {name_or_folder!r}.")
    if not Path(name_or_folder).is_file():
        published = read_published(ModelFiles(name_or_folder))
        with damage_explained(name_or_folder):
            return Encoder(*published, precision)
    arrays, contents = read_archive(name_or_folder)
    if "tokenizer" not in (attached := attachments_in(arrays)):
        raise FileFormatError(
            f"{name_or_folder} has no tokenizer. Write it with encoder.save, or open it with jn.load."
        )
    with damage_explained(name_or_folder):
        return from_arrays(arrays | attached, precision, contents["frozen"])
