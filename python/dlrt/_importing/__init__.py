"""Opens torch's own kinds of checkpoint for `restore(source=)`. C++ fits them to the state."""

from pathlib import Path

from dlrt import _C
from dlrt._errors import CheckpointError
from dlrt._importing.dcp import DcpFolder
from dlrt._importing.pickles import load_safely
from dlrt._state import tree


def open_source(path: Path) -> _C.ImportedFile:
    try:
        if not path.is_dir():
            return _C.ImportedFile(tree.encode(load_safely(path), path.name), None)
        folder = DcpFolder(path)
        return _C.ImportedFile(tree.encode(folder.outline(), path.name), folder.read_box)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except Exception as error:
        # Before that marker is torch's advice to pass weights_only=False.
        said = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise CheckpointError(
            f"cannot read {path} as a torch checkpoint: {said or type(error).__name__}\n"
            "  If it is truncated, copy it again. If it loads in your own script, save its "
            "state_dicts again with torch.save."
        ) from error
