# One paceline job on three pods, for Kubernetes 1.31 or later.
#
# 1. Build the image of the Dockerfile beside this file, push it to your registry, and name it below.
# 2. Make a volume claim "paceline" that all pods can write to (ReadWriteMany). Put the rows in its folder "train".
# 3. Make the keys, and start the job. The run appears in the volume's folder "run".
#
#     paceline keys new ~/paceline-keys
#     kubectl create secret generic paceline-keys --from-file=keys=$HOME/paceline-keys
#     kubectl apply -f examples/kubernetes/job.yaml
#
# To rename the Job, also change the service's name and selector, the subdomain and MASTER_ADDR.
# For GPUs, add the limit "nvidia.com/gpu: 1". NCCL is not encrypted, so it needs --set=trusted_network=true.
# A new pod compiles for about a minute, unless NUMBA_CACHE_DIR names a folder of the volume.

# This headless service gives pod N the name train-N.train.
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
  completions: 3 # Keep this, parallelism and WORLD_SIZE equal.
  parallelism: 3
  backoffLimit: 30 # The loss of pod 0 can fail every pod once.
  podReplacementPolicy: Failed # A pod saves or hands over before its replacement starts.
  podFailurePolicy:
    rules:
      - action: Ignore # An eviction is no fault of the job's.
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob # A bad row or setting would be as bad the next time.
        onExitCodes:
          operator: In
          values: [2]
  successPolicy:
    rules:
      - succeededIndexes: "0" # Pod 0 has the result. A replacement that comes too late must not keep the Job open.
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # Time to save a checkpoint.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: paceline
          image: paceline:latest # Name your own registry's copy.
          imagePullPolicy: IfNotPresent
          args:
            - train
            - ctr
            - /shared/train
            - --on=env
            - --auto-resume
            - --checkpoint-every=1000
            - --set=keep_epochs=3
            - --out=/shared/run
          env: # Kubernetes adds JOB_COMPLETION_INDEX.
            - name: WORLD_SIZE
              value: "3"
            - name: MASTER_ADDR
              value: train-0.train
            - name: PACELINE_KEYS
              value: /keys/keys
          resources:
            limits: # A worker takes its count of threads from this limit.
              cpu: "4"
              memory: 8Gi
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: keys
              mountPath: /keys
              readOnly: true
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: paceline
        - name: keys
          secret:
            secretName: paceline-keys
            defaultMode: 0440
