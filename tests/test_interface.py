"""The user docs define what is public. interface.txt lists what is exported, so that a change shows in review."""

import inspect
import re
from pathlib import Path

import click
from jitnet.cli.main import main

import jitnet as jn
from jitnet import sklearn
from jitnet.core.registry import is_built_in

MANUAL = "\n".join(page.read_text("utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
LISTING = Path(__file__).with_name("interface.txt")
HEADING = "# What jitnet exports today. Only what the user docs show is public; CHANGELOG.md has each break of that."


def signature_of(thing):
    parameters = inspect.signature(thing).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def members_of(cls):
    """Those without an underscore, other than the constructor's arguments, which instances keep under their names."""
    names = set(getattr(cls, "__dataclass_fields__", ()))
    for base in filter(is_built_in, cls.__mro__):
        names |= set(vars(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            if inspect.unwrap(method).__code__.co_filename.endswith(".py"):
                names |= set(re.findall(r"\bself\.(\w+)(?=[\w., ]*(?::.*)? = )", inspect.getsource(method)))
    if cls is jn.Input:
        names -= {"described", "dims", "has_batch", "op", "origin", "with_inputs"}  # which are the compiler's
    options = () if cls is jn.Run else inspect.signature(cls).parameters
    return {name for name in names if not name.startswith("_") and name not in options}


def describe(name, thing):
    if not inspect.isclass(thing):
        return [name + signature_of(thing)]
    bases = [base for base in thing.__mro__[1:-1] if base.__name__ in jn.__all__ or base.__module__ == "builtins"]
    if issubclass(thing, Exception):
        return [f"{name} is {', '.join(base.__name__ for base in bases[:-2])}".removesuffix(" is ")]
    inherited = {member for base in bases for member in (*members_of(base), *inspect.signature(base).parameters)}
    is_made_by_jitnet = thing in (jn.Run, jn.Loss, jn.Network, jn.Predictor, jn.Schedule, jn.Stream)
    lines = [name + signature_of(thing) * (not is_made_by_jitnet) + (f" is {bases[0].__name__}" if bases else "")]
    for member in sorted(members_of(thing) - inherited):
        value = getattr(thing, member, None)
        lines.append(f"{name}.{member}" + (signature_of(value) if inspect.isroutine(value) else ""))
    return lines


def commands(name, command):
    words = ["/".join(each.opts + each.secondary_opts) for each in command.params]
    yield " ".join([name, *words])
    for inner in sorted(command.commands) if isinstance(command, click.Group) else ():
        yield from commands(f"{name} {inner}", command.commands[inner])


def interface():
    things = {name: getattr(jn, name) for name in jn.__all__ if name not in ("math", "ops")}
    things |= {
        f"{part}.{name}": getattr(getattr(jn, part), name)
        for part in ("math", "ops")
        for name in getattr(jn, part).__all__
    }
    lines = [line for name in sorted(things) for line in describe(name, things[name])]
    # The estimators' members are scikit-learn's.
    lines += [f"sklearn.{name}{signature_of(getattr(sklearn, name))}" for name in sklearn.__all__]
    return [HEADING, *lines, *commands("jitnet", main)]


def test_the_interface_is_as_listed():
    """After a deliberate change: python -m tests.test_interface"""
    assert interface() == LISTING.read_text("utf-8").splitlines()


def test_every_public_name_and_member_is_documented():
    # The docs write a family of three as, for example, Conv{1,2,3}D.
    names = {re.sub(r"[123]D$", "{1,2,3}D", name) for name in (*jn.__all__, *jn.ops.__all__)}
    names |= {found[1] for line in interface() if (found := re.match(r"[A-Z]\w*\.(\w+)", line))}
    code = " ".join(re.findall(r"`+([^`]+)`+", MANUAL))
    assert not sorted(name for name in names if not re.search(rf"\b{re.escape(name)}\b", code))


if __name__ == "__main__":
    LISTING.write_text("\n".join(interface()) + "\n", "utf-8")
