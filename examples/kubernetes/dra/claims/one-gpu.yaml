# One NVIDIA GPU. Any image with glibc will do: nvidia-smi and the libraries come from the node.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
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
  name: one-gpu
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: one-gpu}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [nvidia-smi, --list-gpus]
      resources:
        claims: [{name: devices}]
