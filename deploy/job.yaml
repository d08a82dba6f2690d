# One node's run on EKS (Kubernetes 1.31 or later). Edit the image, the args and the resources, which
# are for a g5.2xlarge. The service account needs a role that can write to the mirror.
# See docs/clusters.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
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
              dlrt run -- "$@" &
              trap 'kill $!; sleep 5' TERM
              wait $!; wait $!
            - bash
          args: [python, train.py, --checkpoints, /scratch/run, --mirror, "s3://BUCKET/runs/a"]
          # With requests equal to limits, a pod that outgrows its memory is killed, not evicted.
          resources:
            requests: &resources
              nvidia.com/gpu: 1
              cpu: 6
              memory: 24Gi # This includes /dev/shm and the copy of the state that a save makes.
              ephemeral-storage: 10Gi # This includes /scratch.
            limits: *resources
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
