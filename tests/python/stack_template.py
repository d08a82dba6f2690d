"""deploy/queue.yaml as data, with its controller as a module."""

import sys
import types

import yaml

from helpers import ROOT


class _Loader(yaml.SafeLoader):
    pass


def _function(loader, name, node):
    construct = {
        yaml.ScalarNode: loader.construct_scalar,
        yaml.SequenceNode: lambda node: loader.construct_sequence(node, deep=True),
    }
    return {name: construct[type(node)](node)}


_Loader.add_multi_constructor("!", _function)
RESOURCES = yaml.load((ROOT / "deploy/queue.yaml").read_text(), _Loader)["Resources"]

controller = sys.modules["controller"] = types.ModuleType("controller")
exec(RESOURCES["Controller"]["Properties"]["Code"]["ZipFile"], controller.__dict__)
