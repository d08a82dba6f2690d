import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from dlrt import _C
from dlrt._checks import as_int
from dlrt._tuning.bookmark import Bookmark
from dlrt._tuning.memory import is_out_of_memory
from dlrt._world import rank_and_size


class BatchPlan(NamedTuple):
    """The result of `find_batch_size`.

    Attributes:
        batch_size: The size of one micro-batch on one rank.
        accumulate: The number of micro-batches in each update.
    """

    batch_size: int
    accumulate: int


def find_batch_size(
    step_fn: Callable[[int], object], *, global_batch_size: int | None = None, limit: int = 65536
) -> BatchPlan:
    """Finds the largest batch size that fits in memory.

    Models, optimizers, schedulers, scalers, loaders and the global random state are restored after
    each trial. Every rank must call it, before wrapping the model in DDP, and all get the same
    result.

    Args:
        step_fn: Runs one whole training step with the batch size that it is given. It must not
            communicate with other ranks.
        global_batch_size: If given, the result is chosen so that `batch_size` times `accumulate`
            times the number of ranks equals this exactly.
        limit: The largest batch size to try. Set it on a CPU, where running out of memory kills the
            process.

    Returns:
        A named tuple `(batch_size, accumulate)`. Without `global_batch_size`, `accumulate` is 1.

    Raises:
        RuntimeError: If even a batch of one runs out of memory.
        ValueError: If `global_batch_size` is not a multiple of the number of ranks.
    """
    ranks = rank_and_size()[1]
    wanted = as_int("global_batch_size", global_batch_size)
    request = _C.BatchRequest(as_int("limit", limit), wanted, ranks)
    bookmark = Bookmark()

    def tries(size: int) -> bool:
        try:
            step_fn(size)
            step_fn(size)  # Only now are the optimizer's moments there beside the activations.
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def fits(size: int) -> bool:
        try:
            return tries(size)
        finally:
            gc.collect()
            bookmark.go_back()
            torch.cuda.empty_cache()

    found = [request.largest(fits)] * ranks
    if ranks > 1:
        dist.all_gather_object(found, found[0])
    return BatchPlan(*request.plan(min(found)))
