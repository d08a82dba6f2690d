"""Facts about Python, torch and TensorFlow.

`probe_apart` gathers them in other processes, so that the doctor outlives an import that crashes.
"""

import importlib
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

from _dlrt_tools.installation import rebuild_command

_PATIENCE = 90  # A first import from a fresh EBS volume reads gigabytes from S3.
_MARK = "dlrt facts: "


def _python_facts() -> dict[str, Any]:
    return {
        "executable": sys.executable,
        "prefix": sys.prefix,
        "version": platform.python_version(),
    }


def _torch_facts() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    cuda: Any = torch.cuda
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, cuda.nccl.version())) if has_nccl else None,
        # torch.cuda.get_arch_list() is empty just when it is needed.
        "architectures": (torch._C._cuda_getArchFlags() or "").split()
        if torch.version.cuda
        else [],
        "gpus": [{"name": gpu.name, "capability": 10 * gpu.major + gpu.minor} for gpu in gpus],
        "cuda_error": " ".join(str(each.message) for each in caught)[:400],
        "threads": torch.get_num_threads(),
    }


def _dlrt_facts() -> dict[str, Any]:
    return {"version": importlib.import_module("dlrt").__version__}


def _tensorflow_facts() -> dict[str, Any]:
    tensorflow = importlib.import_module("tensorflow")
    flags = os.environ.get("TF_XLA_FLAGS", "").split()
    jit = [flag.partition("=")[2] for flag in flags if flag.startswith("--tf_xla_auto_jit=")]
    return {
        "version": tensorflow.__version__,
        "gpus": len(tensorflow.config.list_physical_devices("GPU")),
        "policy": tensorflow.keras.mixed_precision.global_policy().name,
        "xla": bool(tensorflow.config.optimizer.get_jit()) or jit[-1:] not in ([], ["0"], ["-1"]),
    }


_PROBES: dict[str, Callable[[], dict[str, Any]]] = {
    "torch": _torch_facts,
    "dlrt": _dlrt_facts,
    "tensorflow": _tensorflow_facts,
}


def probe_here() -> dict[str, Any]:
    """For a command that has imported torch already."""
    return {"python": _python_facts(), "torch": _torch_facts()}


def probe_apart() -> dict[str, Any]:
    """torch and TensorFlow each get a process, since their CUDA libraries may clash."""
    groups = [
        ["torch", "dlrt"],
        *([["tensorflow"]] if importlib.util.find_spec("tensorflow") else []),
    ]
    children = [
        subprocess.Popen(
            [sys.executable, "-B", "-c", f"import {__name__} as probes; probes.report({names})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
        )
        for names in groups
    ]
    facts: dict[str, Any] = {"python": _python_facts()}
    for names, child in zip(groups, children, strict=True):
        for line in child.communicate()[0].splitlines():
            if line.startswith(_MARK):
                facts |= json.loads(line.removeprefix(_MARK))
        for name in names:
            facts.setdefault(name, {"error": _cause_of_death(child.returncode)})
    facts["dlrt"]["rebuild"] = rebuild_command()
    return facts


def _cause_of_death(code: int) -> str:
    if code == -signal.SIGALRM:
        return f"the import had not finished after {_PATIENCE} s."
    return f"the import crashed Python ({signal.strsignal(-code) if code < 0 else f'code {code}'})."


def report(names: list[str]) -> None:
    signal.alarm(_PATIENCE)
    for name in names:
        try:
            facts = _PROBES[name]()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            facts = {"error": f"{type(error).__name__}: {first_line:.400}"}
        print(f"\n{_MARK}{json.dumps({name: facts})}", flush=True)
