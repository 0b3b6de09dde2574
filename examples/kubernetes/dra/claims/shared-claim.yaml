# Two pods that use the same GPU. They name one claim, so they run on one node and have one lease.

apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-claim
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: hostler-nvidia-gpu
---
apiVersion: v1
kind: Pod
metadata:
  name: server
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimName: shared-claim}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [sh, -c, nvidia-smi --list-gpus && sleep 60]
      resources:
        claims: [{name: devices}]
---
apiVersion: v1
kind: Pod
metadata:
  name: monitor
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimName: shared-claim}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [sh, -c, nvidia-smi --list-gpus && sleep 60]
      resources:
        claims: [{name: devices}]
