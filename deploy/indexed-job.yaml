# A run on several nodes of EKS (Kubernetes 1.31 or later), with one pod on each. Edit the image, the
# args and the resources, which are for a p4d.24xlarge. The service account needs a role that can
# write to the mirror. See docs/clusters.md.

# Gives the first pod the name train-0.train, which is JOB-0.SERVICE.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # The number of nodes goes in both of these, and in --nnodes.
  completions: 2
  parallelism: 2
  # One failure ends every pod, so each pod has its own count. The limit is higher than on one node,
  # because a node that vanishes without a notice makes the other pods fail.
  backoffLimitPerIndex: 6
  # Once one pod has no retry left, the Job fails and the others are stopped.
  maxFailedIndexes: 0
  # A new pod waits until the old one has saved and ended.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules: # The first that matches applies.
      - action: Ignore
        onExitCodes:
          containerName: train
          operator: In
          values: [75]
      # The pod was killed. An eviction for memory or disk sets DisruptionTarget too, and would
      # otherwise be repeated for ever.
      - action: Count
        onExitCodes:
          containerName: train
          operator: In
          values: [137]
      # The node went before the pod could exit.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: train
      subdomain: train
      terminationGracePeriodSeconds: 120
      # With a hop limit of 1, only the node's own network gets spot notices. It also lets the pod
      # use the node's IAM role: docs/clusters.md has the alternatives.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: train
          image: IMAGE
          # An eviction for memory or disk sends SIGKILL two seconds after SIGTERM. The sleep makes
          # it end with 137, not 75. SIGTERM interrupts the first wait.
          command:
            - bash
            - -c
            - |
              dlrt run --restarts 0 -- "$@" &
              trap 'kill $!; sleep 5' TERM
              wait $!; wait $!
            - bash
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --master-port=29500
            - --rdzv-conf=timeout=1200 # Seconds to wait for the other pods.
            - train.py
            - --checkpoints=/scratch/run
            - --mirror=s3://BUCKET/runs/a
          env:
            # Otherwise torchrun kills its ranks 30 seconds after SIGTERM.
            - { name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "115" }
          ports:
            - containerPort: 29500 # Keeps two such pods off one node, whose ports they would share.
          # With requests equal to limits, a pod that outgrows its memory is killed, not evicted.
          resources:
            requests: &resources
              nvidia.com/gpu: 8
              cpu: 88
              memory: 1000Gi # This includes /dev/shm and the copy of the state that a save makes.
              ephemeral-storage: 50Gi # This includes /scratch.
            limits: *resources
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
