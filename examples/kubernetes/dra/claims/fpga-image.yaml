# An FPGA board, onto which the plugin loads the image `fft` before the pod starts.

apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fpga-image
spec:
  spec:
    devices:
      requests:
        - name: board
          exactly:
            deviceClassName: hostler-fpga
      config:
        # Each parameter is an option for the plugin, as in `hostler run --option image=fft`.
        - opaque:
            driver: hostler
            parameters: {image: fft}
---
apiVersion: v1
kind: Pod
metadata:
  name: fpga-image
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: fpga-image}
  containers:
    - name: main
      image: docker.io/library/debian:trixie-slim
      command: [sh, -c, env | grep ^HOSTLER_]
      resources:
        claims: [{name: devices}]
