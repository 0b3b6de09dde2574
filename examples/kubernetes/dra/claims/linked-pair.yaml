# Two GPUs that have at least 40 GiB each, and that NVLink joins.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-pair
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: hostler-nvidia-gpu
            count: 2
            selectors:
              - cel:
                  expression: device.capacity["hostler"].memory.compareTo(quantity("40Gi")) >= 0
      constraints:
        - matchAttribute: hostler/linkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: linked-pair
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: linked-pair}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [nvidia-smi, --list-gpus]
      resources:
        claims: [{name: devices}]
