# A run on several spot instances, as a managed job of SkyPilot:
#   sky jobs launch skypilot.yaml
# Edit the region, the image, the GPUs and the command. The instances need a role that can write to
# the mirror. See docs/clusters.md.
name: train
num_nodes: 2
workdir: .

resources:
  infra: aws/us-east-1
  image_id: ami-IMAGE # One that has dlrt in /opt/pytorch, such as image.pkr.hcl builds.
  accelerators: A100:8
  use_spot: true
  job_recovery:
    # A preemption uses up no restart. Do not add 124, or a job that always hangs would never end.
    recover_on_exit_codes: [75]
    max_restarts_on_errors: 3

run: |
  export PATH=/opt/pytorch/bin:$PATH
  dlrt run --restarts 0 -- torchrun \
    --nnodes="$SKYPILOT_NUM_NODES" \
    --nproc-per-node="$SKYPILOT_NUM_GPUS_PER_NODE" \
    --node-rank="$SKYPILOT_NODE_RANK" \
    --master-addr="$(head -n 1 <<<"$SKYPILOT_NODE_IPS")" \
    --master-port=29500 \
    train.py --checkpoints="$HOME/run" --mirror=s3://BUCKET/runs/a
