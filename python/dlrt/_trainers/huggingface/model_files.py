"""All that `from_pretrained` needs besides the weights, as an entry of a state."""

import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from dlrt._state.adapter import Adapter
from dlrt._state.model import unwrapper


class ModelFiles:
    """A model's configuration and tokenizer, for `dlrt export --format huggingface`.

    `SpotCallback` saves them by itself. In a loop of your own, put this in the state under the name
    `huggingface`, and the model under the name `model`.

    Args:
        model: A model of Transformers or of PEFT, outside any DDP wrapper.
        tokenizer: Its tokenizer or processor, if it has one.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if not is_exportable(model):
            raise TypeError(
                f"ModelFiles needs a model of Transformers or PEFT, not a {type(model).__name__}"
            )
        state = model.state_dict(keep_vars=True)
        is_adapter = bool(getattr(model, "peft_config", None))
        with tempfile.TemporaryDirectory() as folder:
            wanted = (_save_adapter if is_adapter else _save_model)(model, state, Path(folder))
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            files = {
                str(path.relative_to(folder)): torch.tensor(
                    bytearray(path.read_bytes()), dtype=torch.uint8
                )
                for path in sorted(Path(folder).rglob("*"))
                if path.is_file()
            }
        unwrap = unwrapper(model)
        keys = {id(tensor): unwrap(key) for key, tensor in reversed(state.items())}
        self._saved = dict(
            files=files,
            stem="adapter_model" if is_adapter else "model",
            tensors={
                unwrap(name): [keys.get(id(tensor)), tensor.numel() * tensor.element_size()]
                for name, tensor in wanted.items()
                if isinstance(tensor, torch.Tensor)
            },
        )


class _ModelFilesAdapter(Adapter):
    has_script_state = False

    @staticmethod
    def understands(value: Any) -> bool:
        return isinstance(value, ModelFiles)

    def read(self) -> Any:
        return self.target._saved

    def write(self, state: Any) -> None:
        """The script has made them again."""


def is_exportable(model: object) -> bool:
    peft = sys.modules.get("peft")
    return isinstance(model, PreTrainedModel) or (
        peft is not None and isinstance(model, peft.PeftModel)
    )


def _save_model(model: Any, state: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    if model._auto_class is not None:
        custom_object_save(model, folder, config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that from_pretrained accepts.
        model.generation_config.to_json_file(folder / "generation_config.json")
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    return {key: value for key, value in state.items() if state.get(tied.get(key)) is not value}  # type: ignore[arg-type]


def _save_adapter(model: Any, state: dict[str, Any], folder: Path) -> dict[str, Any]:
    import peft

    active = model.active_adapters
    name = (active() if callable(active) else active)[0]
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    config.save_pretrained(folder)
    file = folder / "adapter_config.json"
    sets = {key: sorted(value) for key, value in config.to_dict().items() if isinstance(value, set)}
    file.write_text(json.dumps(json.loads(file.read_text()) | sets, indent=2, sort_keys=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They speak of a save that the user has not asked for.
        tensors: dict[str, Any] = peft.get_peft_model_state_dict(model, state, name)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + key: tensor for key, tensor in tensors.items()}
