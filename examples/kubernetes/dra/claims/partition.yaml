# A MIG instance with the profile 3g.40gb. With `[partitioning] on-demand` in hostler.toml and the
# feature gate DRAPartitionableDevices, the daemon makes the instance if it does not exist.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: partition
spec:
  spec:
    devices:
      requests:
        - name: instance
          exactly:
            deviceClassName: hostler-mig
            selectors:
              - cel:
                  expression: device.attributes["hostler"].resource == "nvidia.com/mig-3g.40gb"
---
apiVersion: v1
kind: Pod
metadata:
  name: partition
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: partition}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [nvidia-smi, --list-gpus]
      resources:
        claims: [{name: devices}]
