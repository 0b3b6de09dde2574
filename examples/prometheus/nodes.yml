# Prometheus follows this file without a restart.
- targets:
    - gpu-node-1:9477
    - gpu-node-2:9477
