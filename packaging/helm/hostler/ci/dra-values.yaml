api: dra
image: {repository: registry.example/hostler}
config:
  sharing: {allow: true, smallest: 0.25}
  partitioning: {on-demand: [7]}
dra:
  classes:
    hostler-fpga: null
    hostler-small: {resource: nvidia.com/mig-1g.10gb, extendedResourceName: nvidia.com/mig-1g.10gb}
