# A GPU of any vendor and an RDMA NIC, under the same PCIe root.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-nic
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: hostler-gpu
        - name: nic
          exactly:
            deviceClassName: hostler-nic
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-and-nic
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: gpu-and-nic}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [sh, -c, env | grep ^HOSTLER_]
      resources:
        claims: [{name: devices}]
