import os

import pytest

from helpers import ROOT
from installing import attempt
from made_up_aws import DLRT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("code", "calls"), [(0, ""), (1, ""), (75, "requeue 7\n")])
def test_the_batch_script_requeues_only_a_preempted_job(tmp_path, code, calls):
    for name, body in (("srun", 'exec "$@"'), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join(map(str, [tmp_path, DLRT.parent, os.environ["PATH"]]))
    result = attempt(
        ROOT / "deploy/train.sbatch", "sh", "-c", f"exit {code}", PATH=path, SLURM_JOB_ID=7
    )
    assert (result.returncode, result.stdout) == (code, calls)
