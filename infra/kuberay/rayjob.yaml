# The OpenWebText experiment on Kubernetes, with KubeRay 1.6 or later. It has never been run: see docs/clusters.md.
# Replace IMAGE, BUCKET, PREFIX and OPERATOR_NAMESPACE, then `kubectl apply --filename` it.

# Give this account access to the bucket, by EKS Pod Identity or the like. The pods hold no keys.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: duo-scale
---
# The dashboard has to listen on the pod's address, because the operator submits and watches the job through it.
# So nothing else may reach it, nor the ports of NCCL and torch.distributed, which ask for no token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: duo-scale-owt
spec:
  podSelector:
    matchLabels: {duo-scale/job: owt}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {duo-scale/job: owt}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: OPERATOR_NAMESPACE}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: duo-scale-owt
spec:
  entrypoint: >-
    duo-scale reproduce owt --on ray --root s3://BUCKET/PREFIX
    --workers 16 --set resources.min_workers=8 --set site.ray.wait_minutes=30
  # No submitter pod, whose eviction in the second week would count as a failure of the job.
  submissionMode: HTTPMode
  # Each retry gets a new cluster, and continues from the store.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    # The operator makes a random token, keeps it in a Secret and gives it to each container.
    authOptions:
      mode: token
    # No GPU is held while the data is prepared.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      # Longer than the gap between two tasks.
      idleTimeoutSeconds: 900
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    # The head downloads and tokenizes the data. Losing it costs a retry, so keep it off spot nodes.
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-gpus: "0"
      template:
        metadata:
          labels: {duo-scale/job: owt}
        spec:
          serviceAccountName: duo-scale
          restartPolicy: Never
          securityContext: &not-root
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: IMAGE
              securityContext: *unprivileged
              resources:
                requests: &head {cpu: "16", memory: 64Gi, ephemeral-storage: 300Gi}
                limits: *head

    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: {duo-scale/job: owt}
          spec:
            serviceAccountName: duo-scale
            # The account may resize the cluster, which only the head's autoscaler has reason to do.
            automountServiceAccountToken: false
            restartPolicy: Never
            securityContext: *not-root
            # The time that an evicted pod has to save. A spot node itself may go sooner.
            terminationGracePeriodSeconds: 600
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: IMAGE
                securityContext: *unprivileged
                # Kubernetes sends SIGTERM only after this hook, and Ray then waits for no more than 30 s.
                lifecycle:
                  preStop:
                    exec: {command: [duo-scale-drain]}
                resources:
                  # Add your cluster's RDMA devices, such as `vpc.amazonaws.com/efa: "32"`, or NCCL uses TCP.
                  # The disk holds up to 20 GB of cached rows, compiled kernels and the models that judge samples.
                  requests: &worker {cpu: "64", memory: 512Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: "8"}
                  limits: *worker
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              # For NCCL and Ray's object store.
              - name: shared-memory
                emptyDir: {medium: Memory}
