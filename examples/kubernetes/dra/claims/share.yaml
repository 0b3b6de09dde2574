# 30 GiB of a GPU, whose remaining memory other claims can get. It needs `[sharing]` in
# hostler.toml, and the feature gate DRAConsumableCapacity.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: hostler-nvidia-gpu
            # Without this selector, the claim could also get the whole of a GPU that is not shared.
            selectors:
              - cel:
                  expression: device.allowMultipleAllocations
            capacity:
              requests: {memory: 30Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: share
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: share}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [nvidia-smi, --list-gpus]
      resources:
        claims: [{name: devices}]
