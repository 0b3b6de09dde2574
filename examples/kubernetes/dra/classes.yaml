# A claim names one of these classes, and narrows it with selectors of its own.
# An `extendedResourceName` also serves pods that ask for that resource in `limits`,
# if the cluster has the feature gate DRAExtendedResource.
# `cargo xtask chart` writes this file from the Helm chart in packaging/helm/hostler.

apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler"
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-amd-gpu"
spec:
  extendedResourceName: "amd.com/gpu"
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].resource == "amd.com/gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-fpga"
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].class == "fpga"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-gpu"
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].class == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-mig"
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].class == "mig"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-nic"
spec:
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].class == "nic"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: "hostler-nvidia-gpu"
spec:
  extendedResourceName: "nvidia.com/gpu"
  selectors:
    - cel:
        expression: |-
          device.driver == "hostler" && device.attributes["hostler"].resource == "nvidia.com/gpu"
