"""Writes in place: which can be removed, and which limit the order in which a graph's nodes may run."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from jitnet.interop.pytorch.backend.nodes import example, is_opaque, layout_of, storages, tensors_in
from jitnet.interop.pytorch.reading import arguments_of, name_of
from jitnet.interop.pytorch.translation import is_in_place, out_of_place

_GENERATOR = "the random generator"


def _written_operands(node: fx.Node) -> list[fx.Node]:
    declared = getattr(getattr(node.target, "_schema", None), "arguments", ())
    written = [arguments_of(node)[each.name] for each in declared if each.alias_info and each.alias_info.is_write]
    return [each for each in pytree.tree_leaves(written) if isinstance(each, fx.Node)]


def remove_private_writes(graph: fx.Graph) -> None:
    """Turn `y += x` into `y = y + x` wherever nothing else can see the write."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    # The nodes in each storage that was made since the last opaque call, which may have kept any earlier tensor
    aliases: dict[Hashable, list[fx.Node]] = {}
    renamed: dict[Hashable, Hashable] = {}  # the fake tensors still show the storages as they were with the writes
    for node in graph.nodes:
        originals = storages(node)
        node.meta["storages"] = {renamed.get(each, each) for each in originals}
        if is_opaque(node):
            aliases.clear()
            continue
        if is_in_place(node) and _written_operands(node) == [node.args[0]]:
            target = node.args[0]
            sharing = [each for storage in storages(target) for each in aliases.get(storage, ())]
            is_seen = any(order[user] > order[node] for each in sharing if each is not target for user in each.users)
            if target in sharing and not is_seen and _make_out_of_place(node):
                target.replace_all_uses_with(node, lambda user, write=node: order[user] > order[write])
                renamed |= dict.fromkeys(originals, node)
                node.meta["storages"] = {node}
        is_new = node.op == "call_function" and not any(storages(node) & storages(x) for x in node.all_input_nodes)
        for storage in storages(node):
            if is_new or storage in aliases:
                aliases.setdefault(storage, []).append(node)


def _make_out_of_place(node: fx.Node) -> bool:
    twin = out_of_place(node.target)
    if twin is node.target or torch.Tag.nondeterministic_seeded in twin.tags:
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
    with torch.no_grad():
        if layout_of(twin(*args, **kwargs)) != layout_of(example(node)):
            return False
    node.target = twin
    return True


def draws_noise(node: fx.Node) -> bool:
    if name_of(node.target) == "scaled_dot_product_attention":
        return arguments_of(node)["dropout_p"] != 0
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class Effects(NamedTuple):
    """The storages and other state that some nodes read and write."""

    reads: set[Hashable]
    writes: set[Hashable]

    def conflict_with(self, other: "Effects") -> bool:
        return bool(self.writes & other.reads or self.reads & other.writes or self.writes & other.writes)

    def include(self, other: "Effects") -> None:
        self.reads.update(other.reads)
        self.writes.update(other.writes)


def effects_in(graph: fx.Graph) -> dict[fx.Node, Effects]:
    """Tensors from outside the graph may share memory on a later call, so all of one type count as one storage."""
    outside: set[Hashable] = set()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") or (is_opaque(node) and node.op != "output"):
            outside.update(*map(storages, (node, *node.all_input_nodes)))

    def exact(nodes: Any) -> set[Hashable]:
        return set().union(*(storages(each) for each in nodes if each is not None))

    def with_aliases(nodes: list[fx.Node]) -> set[Hashable]:
        return exact(nodes) | {x.dtype for each in nodes if storages(each) & outside for x in tensors_in(example(each))}

    effects = {}
    for node in graph.nodes:
        writes = with_aliases(_written_operands(node))
        if draws_noise(node):
            writes.add(_GENERATOR)
        if name_of(node.target) in ("batch_norm", "instance_norm"):  # whose schemas do not tell
            given = arguments_of(node)
            if given.get("training") or given.get("use_input_stats"):
                writes |= exact([given["running_mean"], given["running_var"]])
        effects[node] = Effects(with_aliases(node.all_input_nodes), writes)
    return effects
