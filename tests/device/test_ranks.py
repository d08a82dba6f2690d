import os
import sys
from pathlib import Path

from launching import as_programs


def on_two_ranks(rig, case, directory):
    def variables(rank):
        # NCCL lets two ranks share a GPU if it takes them for different hosts.
        shares = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"} if rig.count < 2 else {}
        return shares | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}

    script = Path(__file__).with_name("ranks.py")
    return as_programs(2, sys.executable, script, case, directory, variables=variables)


def test_fsdp_with_cpu_offload_casts_clips_weighs_and_resumes(rig, tmp_path):
    codes, outputs = on_two_ranks(rig, "offload", tmp_path)
    assert codes == [0, 0], "\n".join(outputs)


def test_ddp_resumes_inside_a_window_to_the_same_bits(rig, tmp_path):
    codes, outputs = on_two_ranks(rig, "replicas", tmp_path)
    assert codes == [0, 0], "\n".join(outputs)


def test_global_batches_give_the_bits_of_one_rank(rig, tmp_path):
    codes, outputs = on_two_ranks(rig, "global_batches", tmp_path)
    assert codes == [0, 0], "\n".join(outputs)


def test_a_notice_in_a_sharded_evaluation_stops_all_ranks_at_one_poll(rig, tmp_path):
    codes, outputs = on_two_ranks(rig, "poll", tmp_path)
    assert codes == [75, 75], "\n".join(outputs)
    assert outputs[0].count("batch") == outputs[1].count("batch") < 10
    assert "Error" not in "".join(outputs)


def test_a_rank_that_exits_does_not_wait_for_its_peer(rig, tmp_path):
    codes, outputs = on_two_ranks(rig, "leave", tmp_path)
    assert codes == [3, 0], "\n".join(outputs)
