# A claim names one of these classes, and narrows it with selectors of its own.
#
# A class with an `extendedResourceName` also serves pods that ask for that resource in `limits`, if
# the cluster has the feature gate DRAExtendedResource. Other clusters ignore the field.

# Every device of every plugin, including plugins that you install later.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler
spec:
  selectors:
    - cel:
        expression: device.driver == "hostler"
---
# GPUs of any vendor.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-gpu
spec:
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].class == "gpu"
---
# NVIDIA's GPUs, without their MIG instances.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-nvidia-gpu
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].resource == "nvidia.com/gpu"
---
# AMD's GPUs and their compute partitions.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-amd-gpu
spec:
  extendedResourceName: amd.com/gpu
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].resource == "amd.com/gpu"
---
# MIG instances of any profile.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-mig
spec:
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].class == "mig"
---
# RDMA NICs.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-nic
spec:
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].class == "nic"
---
# FPGA boards.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hostler-fpga
spec:
  selectors:
    - cel:
        expression: device.driver == "hostler" && device.attributes["hostler"].class == "fpga"
