"""From an encoded tree back to a program's values."""

import enum
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dlrt._state import classes, generators, metrics, scalars, shards, tensors
from dlrt._state.classes import Known, name_of, short

_NAMING = ("enum", "namedtuple", "object", "reference", "stateful", "subclass")
_DECODERS: dict[str, Callable[..., Any]] = {
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "torch.Size": lambda *sizes: torch.Size(sizes),
    "slice": slice,
    **scalars.DECODERS,
    **tensors.DECODERS,
}


def decode(tree: Any, known: Known | None = None, live: Any = None) -> Any:
    """`live` is the value that the program has now. Its objects that load themselves are loaded.

    What is of a class that is not `known` comes as plain values.
    """
    return _Decoder(known or Known()).decode(tree, live)


def _tagged(tree: Any) -> Iterator[tuple[Any, ...]]:
    if type(tree) is tuple:
        yield tree
    for item in (*tree, *tree.values()) if type(tree) is dict else tree:
        if type(item) in (list, dict, tuple):
            yield from _tagged(item)


def unknown_names(tree: Any, known: Known) -> list[str]:
    """Why the tree cannot be decoded as it was saved, one line a reason."""
    problems, find = {}, functools.cache(known.find)
    for tag, *items in _tagged([tree]):
        if tag in _NAMING and find(items[0]) is None:
            problems[items[0]] = (
                f"It holds a {short(items[0])} from the module {items[0].partition(':')[0]}, "
                "which this program does not know. If it is a dataclass, a named tuple or an "
                "enum, define it before restore(). Otherwise put an instance of it in the state, "
                "or pass it to torch.serialization.add_safe_globals."
            )
        if tag == shards.OPAQUE_TAG and not shards.has_cut(*items[1:]):
            problems[tag] = (
                "It holds quantized shards, which cannot be resharded. Use the same number of "
                "ranks and the same device mesh as when it was saved."
            )
    return list(problems.values())


def unknown_subclass(tree: Any) -> str | None:
    """A kind of tensor in the tree that this program cannot make."""
    names = {items[0] for tag, *items in _tagged([tree]) if tag == "subclass"}
    return next((name for name in sorted(names) if Known().find(name) is None), None)


def _part(live: Any, key: Any) -> Any:
    if isinstance(live, Mapping):
        return live.get(key)
    if isinstance(live, Sequence) and isinstance(key, int) and key < len(live):
        return live[key]
    return None


class _Decoder:
    def __init__(self, known: Known) -> None:
        self._known = known
        self._find = functools.cache(known.find)

    def decode(self, tree: Any, live: Any = None) -> Any:
        kind = type(tree)
        if kind is list:
            if live is None:
                return [self.decode(item) for item in tree]
            return [self.decode(item, _part(live, i)) for i, item in enumerate(tree)]
        if kind is dict:
            keys = zip(map(self._key, tree), tree.values(), strict=True)
            return {key: self.decode(value, _part(live, key)) for key, value in keys}
        if kind is not tuple:
            # C++ has filled it in place, and it may be a parameter that others train.
            return live if live is not None and tensors.is_same_memory(live, tree) else tree
        tag, *items = tree
        if tag in _DECODERS:
            return _DECODERS[tag](*map(self.decode, items))
        if tag not in _BY_TAG:
            raise ValueError(f'it holds a "{tag}", which this version of dlrt cannot read')
        return _BY_TAG[tag](self, live, *items)

    def _key(self, key: Any) -> Any:
        """A tensor is a key by its identity, so a model's parameter must be that very one."""
        if type(key) is str or not isinstance(key, torch.Tensor):
            return self.decode(key)
        return self._parameters.get((key.data_ptr(), key.shape), key)

    @functools.cached_property
    def _parameters(self) -> dict[tuple[int, torch.Size], torch.Tensor]:
        models = (
            each for each in self._known.entries.values() if isinstance(each, torch.nn.Module)
        )
        plain = (p for model in models for p in model.parameters() if type(p) is torch.nn.Parameter)
        return {(parameter.data_ptr(), parameter.shape): parameter for parameter in plain}

    def _class(self, name: str, live: Any) -> Any:
        """Two classes have one name if a function that makes one has been called twice."""
        is_alike = live is not None and type(live).__qualname__ == short(name)
        return type(live) if is_alike else self._find(name)

    def defaultdict(self, live: Any, entries: Any, factory: Any) -> Any:
        made = self.decode(factory, getattr(live, "default_factory", None))
        return defaultdict(made if callable(made) else None, self.decode(entries, live))

    def enum(self, live: Any, name: str, member: str | None, value: Any) -> Any:
        kind = self._class(name, live)
        if kind is None:
            return member if value is None else self.decode(value)
        if not issubclass(kind, enum.Enum):
            raise ValueError(f"{short(name)} is no longer an enum")
        is_combined = issubclass(kind, enum.Flag) and member not in kind.__members__
        return kind(self.decode(value)) if is_combined else kind[member]

    def namedtuple(self, live: Any, name: str, fields: Any, *items: Any) -> Any:
        values, kind = self.decode(list(items), live), self._class(name, live)
        if kind is None:
            return tuple(values)
        given = kind._field_defaults | dict(zip(fields[1:], values, strict=True))
        return tuple.__new__(kind, [given[field] for field in kind._fields])

    def object(self, live: Any, name: str, attributes: Any, items: Any) -> Any:
        kind = self._class(name, live)
        fields = self.decode(attributes, None if live is None else classes.fields_of(live))
        content = self.decode(items, live)
        if kind is None:
            return fields if content is None else content
        made = classes.blank(kind)
        if isinstance(made, list):
            list.extend(made, content)
        for key, value in content.items() if isinstance(made, dict) else ():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, value)
        if fields is None:
            object.__setattr__(made, "__dict__", made)
        else:
            classes.set_fields(made, fields)
        return made

    def reference(self, live: Any, name: str) -> Any:
        if callable(live) and short(name_of(live)) == short(name):
            return live
        return name if (found := self._find(name)) is None else found

    def partial(self, live: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        own = live if isinstance(live, functools.partial) else functools.partial(id)
        made = self.decode([function, arguments, keywords], [own.func, own.args, own.keywords])
        return functools.partial(made[0], *made[1], **made[2]) if callable(made[0]) else made[0]

    def stateful(self, live: Any, name: str, state: Any) -> Any:
        if self._find(name) is None:
            return self.decode(state)
        if type(live).__qualname__ != short(name):
            raise ValueError(
                f"the checkpoint holds a {short(name)} here, but the program has no such object "
                "to load it into"
            )
        metrics.load_state(live, self.decode(state, metrics.state_of(live)))
        return live

    def generator(self, live: Any, kind: str, state: Any) -> Any:
        if not isinstance(live, generators.KINDS) or generators.kind_of(live) != kind:
            return generators.made(kind, self.decode(state))
        generators.set_state(live, self.decode(state))
        return live

    def subclass(self, live: Any, name: str, inner: Any, context: Any, *form: list[int]) -> Any:
        own = shards.local(live)
        parts, own_context = tensors.flattened(own) if tensors.is_wrapper(own) else (None, None)
        inner, kind = self.decode(inner, parts), self._class(name, own)
        if kind is None:
            return inner
        if not issubclass(kind, torch.Tensor):
            raise ValueError(f"{short(name)} is not a torch.Tensor subclass")

        def wrap(local: dict[str, Any]) -> Any:
            size, stride = shards.form_beside(inner, local, *form)
            return kind.__tensor_unflatten__(local, self.decode(context, own_context), size, stride)

        return shards.around(inner, wrap)

    def opaque_shard(self, live: Any, local: Any, *cut: list[int]) -> Any:
        if type(local) is tuple and local[0] == shards.PRIVATE_TAG:
            local = local[1]
        return shards.decode_opaque(self.decode(local, shards.local(live)), *cut)


_BY_TAG: dict[str, Callable[..., Any]] = {
    "tuple": lambda self, live, *items: tuple(self.decode(list(items), live)),
    "OrderedDict": lambda self, live, entries: OrderedDict(self.decode(entries, live)),
    "Counter": lambda self, live, entries: Counter(self.decode(entries)),
    "deque": lambda self, live, items, most: deque(self.decode(items, live), most),
    "entry": lambda self, live, name: self._known.entries.get(name, name if live is None else live),
    "generator": _Decoder.generator,
    "partial": _Decoder.partial,
    "defaultdict": _Decoder.defaultdict,
    shards.OPAQUE_TAG: _Decoder.opaque_shard,
    **{tag: getattr(_Decoder, tag) for tag in _NAMING},
}
