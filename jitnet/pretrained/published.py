"""Reading a text encoder as transformers and sentence-transformers save it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.errors import ConversionError, FileFormatError, MissingExtraError
from jitnet.core.extras import require
from jitnet.pretrained.bert import Architecture
from jitnet.pretrained.heads import POOLINGS, Step
from jitnet.pretrained.hub import ModelFiles
from jitnet.storage.archive import read_tensors

Weights = dict[str, np.ndarray]
_FAMILIES = {"bert": "bert", "distilbert": "distilbert"} | dict.fromkeys(
    ("roberta", "xlm-roberta", "camembert"), "roberta"
)
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_DENSE_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid"}
_POOLING_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}  # the others are named as their modes
# The published names of each of a block's layers: in BERT and RoBERTa, and in DistilBERT
_BLOCK_LAYERS = {
    "qkv": (
        "attention.self.query attention.self.key attention.self.value",
        "attention.q_lin attention.k_lin attention.v_lin",
    ),
    "attended": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "expand": ("intermediate.dense", "ffn.lin1"),
    "contract": ("output.dense", "ffn.lin2"),
    "output_norm": ("output.LayerNorm", "output_layer_norm"),
}
# A classifier's hidden layer, its activation, and its last layer
_CLASSIFIERS = {
    "bert": ("pooler.dense", "tanh", "classifier"),
    "roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
}


@dataclass
class Settings:
    """All that defines an encoder but its tokenizer and its weights."""

    architecture: Architecture
    max_length: int
    padding_token: int | None = None  # if, as in RoBERTa, positions begin after its ID and do not count it
    poolings: list[str] = field(default_factory=lambda: ["mean"])
    head: list[Step] = field(default_factory=list)
    labels: list[str] | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    adapters: tuple[int, float] | None = None  # the rank and alpha


def read_published(files: ModelFiles) -> tuple[Settings, Any, Weights]:
    """The settings, the tokenizer, and the weights under jitnet's keys."""
    try:
        return _read(files)
    except (LookupError, TypeError, AttributeError) as error:
        if type(error).__module__ != "builtins":
            raise
        raise FileFormatError(f"The settings of {files.name} are damaged or incomplete ({error!r}).") from error


def _read(files: ModelFiles) -> tuple[Settings, Any, Weights]:
    modules = files.settings("modules.json") or []
    folder = _folder_of(files, modules[0]) if modules else ""
    config = files.settings(f"{folder}config.json", is_needed=True)
    family = _family_of(files, config, has_pooling=len(modules) > 1)
    of_tokenizer = files.settings(f"{folder}tokenizer_config.json")
    of_sentences = files.settings(f"{folder}sentence_bert_config.json") if modules else {}
    sizes, padding = (
        _architecture(files, config, family),
        config.get("pad_token_id", 1) if family == "roberta" else None,
    )
    room = sizes.positions - (0 if padding is None else padding + 1)
    wanted = of_sentences.get("max_seq_length") or of_tokenizer.get("model_max_length") or of_tokenizer.get("max_len")
    settings = Settings(sizes, min(wanted or room, room), padding)
    tokenizer = _tokenizer(files, folder, of_tokenizer, bool(of_sentences.get("do_lower_case")))

    tensors = _Tensors(files, folder, family)
    weights = _body_weights(tensors, sizes, family)
    if len(modules) <= 1 and _classifies(config):
        weights |= _add_classifier(settings, tensors, config, family)
    for module in modules[1:]:
        weights |= _add_module(settings, files, module)
    if modules:
        of_model = files.settings("config_sentence_transformers.json")
        settings.prompts = {name: prompt or "" for name, prompt in (of_model.get("prompts") or {}).items()}
        settings.default_prompt = settings.prompts[name] if (name := of_model.get("default_prompt_name")) else ""
        settings.head += [Step("truncate", size)] if (size := of_model.get("truncate_dim")) else []
    return settings, tokenizer, weights


def _unsupported(files: ModelFiles, what: str) -> ConversionError:
    return ConversionError(
        f"{files.name} has {what}, which load_encoder does not read. With PyTorch, jn.accelerate can run it."
    )


def _folder_of(files: ModelFiles, module: dict[str, Any]) -> str:
    if any(each in module["path"] for each in ("..", "/", "\\", ":")):
        raise FileFormatError(
            f"modules.json of {files.name} names {module['path']!r}, which is not one of its folders."
        )
    return f"{module['path']}/" if module["path"] else ""


def _classifies(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def _family_of(files: ModelFiles, config: dict[str, Any], has_pooling: bool) -> str:
    if (kind := config.get("model_type")) not in _FAMILIES:
        raise _unsupported(files, f"the architecture {kind!r} (the known ones are {', '.join(_FAMILIES)})")
    for key, usual in {"position_embedding_type": "absolute", "is_decoder": False, "auto_map": None}.items():
        if (config.get(key) or usual) != usual:
            raise _unsupported(files, f"{key} = {config[key]!r}")
    for name in () if has_pooling else config.get("architectures") or ():
        if not name.endswith(("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")):
            raise _unsupported(files, f"the head {name}")
    return _FAMILIES[kind]


def _architecture(files: ModelFiles, config: dict[str, Any], family: str) -> Architecture:
    keys: tuple[str, ...] = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "hidden_act",
    )
    keys += ("hidden_dropout_prob", "attention_probs_dropout_prob")
    if is_distilled := family == "distilbert":
        keys = ("dim", "n_layers", "n_heads", "hidden_dim", "activation", "dropout", "attention_dropout")
    width, depth, heads, hidden, activation = (config[key] for key in keys[:5])
    if activation not in _ACTIVATIONS:
        raise _unsupported(files, f"the activation {activation!r}")
    segments = 0 if is_distilled else config.get("type_vocab_size", 2)
    return Architecture(
        config["vocab_size"], config["max_position_embeddings"], segments, width, depth, heads, hidden,
        _ACTIVATIONS[activation], config.get("layer_norm_eps", 1e-12), config.get(keys[5], 0.1),
        config.get(keys[6], 0.1), drops_attended=not is_distilled,
    )  # fmt: skip


def require_tokenizers() -> Any:
    tokenizers = require("tokenizers", "text", "A text encoder")
    if not tokenizers.__version__.startswith("0."):  # 1.0 has another interface
        raise MissingExtraError(
            f"A text encoder needs tokenizers below 1.0, not {tokenizers.__version__}: pip install 'jitnet[text]'"
        )
    return tokenizers


def _tokenizer(files: ModelFiles, folder: str, config: dict[str, Any], lowers: bool) -> Any:
    tokenizers, kind = require_tokenizers(), config.get("tokenizer_class") or ""
    is_word_piece = kind.removesuffix("Fast") in ("BertTokenizer", "DistilBertTokenizer")
    options = {
        "lowercase": config.get("do_lower_case", True),
        "strip_accents": config.get("strip_accents"),
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
    }
    if config.get("truncation_side", "right") != "right":
        raise _unsupported(files, "a tokenizer that cuts texts at their start")
    whole = files.find(f"{folder}tokenizer.json")
    words = None if whole or (kind and not is_word_piece) else files.find(f"{folder}vocab.txt")
    path = words or files.path(f"{folder}tokenizer.json", "Save its tokenizer again with a recent transformers.")
    try:
        if words:
            tokenizer = tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(str(path), **options).to_str())
        else:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise FileFormatError(f"Cannot read {path.name} of {files.name}: {error}.") from None
    if words:
        added = files.settings(f"{folder}added_tokens.json")
        tokenizer.add_tokens(sorted(added, key=added.get))
    elif is_word_piece:  # where the two files disagree, transformers goes by the config
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(**options)
    if lowers:
        normalizers = tokenizers.normalizers
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    return tokenizer


class _Tensors:
    """A file's weights, whether or not it has the family's name before the keys, and the norms' older names."""

    def __init__(self, files: ModelFiles, folder: str, family: str = "") -> None:
        self._name, published = files.name, read_tensors(files.weights(folder))[0]
        self._arrays = {
            key.removeprefix(f"{family}.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
            for key, array in published.items()
        }

    def layer(self, own: str, *names: str, has_bias: bool = True) -> Weights:
        """The weights of the layer `own`, which does the work of the named ones side by side."""
        found = {}
        for part in ("weight", "bias") if has_bias else ("weight",):
            for lacking in (key for name in names if (key := f"{name}.{part}") not in self._arrays):
                raise FileFormatError(f"The weights of {self._name} lack {lacking!r}.")
            arrays = [self._arrays[f"{name}.{part}"] for name in names]
            found[f"{own}.{part}"] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        return found


def _body_weights(tensors: _Tensors, sizes: Architecture, family: str) -> Weights:
    weights = tensors.layer("bert.norm", "embeddings.LayerNorm")
    tables = {"tokens": "word", "positions": "position"} | ({"segments": "token_type"} if sizes.segments else {})
    for own, name in tables.items():
        weights |= tensors.layer(f"bert.{own}", f"embeddings.{name}_embeddings", has_bias=False)
    stack, column = ("transformer", 1) if family == "distilbert" else ("encoder", 0)
    for index in range(sizes.depth):
        for own, names in _BLOCK_LAYERS.items():
            published = (f"{stack}.layer.{index}.{name}" for name in names[column].split())
            weights |= tensors.layer(f"bert.blocks.{index}.{own}", *published)
    return weights


def _add_classifier(settings: Settings, tensors: _Tensors, config: dict[str, Any], family: str) -> Weights:
    hidden, activation, last = _CLASSIFIERS[family]
    weights = tensors.layer("head.dense.0", hidden) | tensors.layer("head.dense.2", last)
    count, names = len(weights["head.dense.2.bias"]), config.get("id2label") or {}
    rate = config.get("seq_classif_dropout", config.get("classifier_dropout"))
    dropout = Step("dropout", rate=settings.architecture.dropout if rate is None else rate)
    settings.head = [Step("dense", settings.architecture.width, activation), dropout, Step("dense", count)]
    settings.poolings, settings.labels = ["cls"], [names.get(str(index), f"LABEL_{index}") for index in range(count)]
    return weights


def _add_module(settings: Settings, files: ModelFiles, module: dict[str, Any]) -> Weights:
    """For one of sentence-transformers' modules after the first."""
    kind, folder = module["type"].rpartition(".")[2], _folder_of(files, module)
    if kind not in ("Normalize", "Pooling", "Dense") or not module["type"].startswith("sentence_transformers."):
        raise _unsupported(files, f"the module {module['type']}")
    if kind == "Normalize":
        settings.head.append(Step("normalize"))
        return {}
    config = files.settings(f"{folder}config.json", is_needed=True)
    if kind == "Pooling":
        flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
        modes = config.get("pooling_mode") or sorted(_POOLING_FLAGS.get(flag, flag) for flag in flags) or "mean"
        settings.poolings, settings.pools_prompt = np.atleast_1d(modes).tolist(), config.get("include_prompt", True)
        for mode in set(settings.poolings) - set(POOLINGS):
            raise _unsupported(files, f"the pooling {mode!r}")
        return {}
    activation = config["activation_function"].rpartition(".")[2]
    is_plain = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if activation not in _DENSE_ACTIVATIONS or config.get("use_residual") or not is_plain:
        raise _unsupported(files, f"a Dense module with {config}")
    settings.head.append(Step("dense", config["out_features"], _DENSE_ACTIVATIONS[activation], config["bias"]))
    return _Tensors(files, folder).layer(f"head.dense.{len(settings.head) - 1}", "linear", has_bias=config["bias"])
