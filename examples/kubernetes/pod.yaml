# kubectl apply --filename pod.yaml, and once it has completed: kubectl logs two-gpus

apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  restartPolicy: Never
  containers:
    - name: main
      # Any image with glibc will do: nvidia-smi and the driver's libraries come from the node.
      image: docker.io/library/debian:trixie-slim
      command: [nvidia-smi, --list-gpus]
      resources:
        limits: {nvidia.com/gpu: 2}
