# How Kubernetes is offered the devices: device-plugin, or dra, which needs Kubernetes 1.34.
api: device-plugin

image:
  # Required: where you have pushed the image, such as registry.example/hostler.
  repository: ""
  # The default is the chart's version.
  tag: ""
  # If this is set, as in sha256:…, it is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # The names of Secrets in the release's namespace.
  pullSecrets: []

# The keys of hostler.toml, with each table as a map. Quote text that YAML would read as something
# else, such as "off" and "1.10".
#
#   config:
#     fence: {mode: "off"}
#     kubernetes:
#       replicas: {nvidia.com/gpu: 4}
config: {}

# Whether a changed configuration replaces the pods, one node after another. If not, every daemon
# reloads it within about a minute, and you restart the pods for a key that needs it.
restartOnChange: true
# How many nodes may be without their daemon during an upgrade, as a number or a percentage.
maxUnavailable: 1

# The folder on the node in which the driver is installed. The GPU Operator's is /run/nvidia/driver.
driverRoot: /
kubeletDir: /var/lib/kubelet
# Whether the daemon reads the node's /etc/passwd and /etc/group, for people who run jobs there.
nodeAccounts: true

plugins:
  # ConfigMaps with plugin files. If there are none, plugins come from the node's /etc/hostler/plugins.
  configMaps: []
dropIns:
  # ConfigMaps and Secrets with *.toml files. If there are none, drop-in files come from the node's
  # /etc/hostler/conf.d.
  configMaps: []
  secrets: []

dra:
  # Set this for the upgrade from dra to device-plugin. The daemons then keep the access that they
  # need to withdraw their slices, and to serve the claims that are left.
  leaving: false
  # Whether the daemons may read a pod by its name, to learn which container takes which request.
  # Without it, a pod with several requests for GPUs gets no CUDA_VISIBLE_DEVICES.
  readPods: true
  # The DeviceClasses, by name. Each has the devices of a `class`, those of a `resource`, or all.
  # An `extendedResourceName` also serves pods that ask for that name in their limits, if the
  # cluster has the feature gate DRAExtendedResource. Set a class to null to leave it out.
  classes:
    hostler: {}
    hostler-gpu: {class: gpu}
    hostler-nvidia-gpu: {resource: nvidia.com/gpu, extendedResourceName: nvidia.com/gpu}
    hostler-amd-gpu: {resource: amd.com/gpu, extendedResourceName: amd.com/gpu}
    hostler-mig: {class: mig}
    hostler-nic: {class: nic}
    hostler-fpga: {class: fpga}

metrics:
  # Whether the daemon serves its metrics and its read-only web page on a port.
  enabled: true
  # Use "::" if pods have only IPv6 addresses.
  address: 0.0.0.0
  port: 9477
  # Whether the port names users, namespaces and pods. Set this only if your network enforces
  # NetworkPolicies, or every pod could read those names.
  details: false
  networkPolicy:
    enabled: true
    # The namespaces whose pods may reach the port.
    namespaces: [monitoring]
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# While the daemon is away no pod gets a device, so it is the last to be evicted, whatever the taints.
tolerations: [{operator: Exists}]
priorityClassName: system-node-critical
# No limit: compiling a plugin briefly takes far more, and has a limit of its own.
resources:
  requests: {cpu: 50m, memory: 128Mi}
# No NetworkPolicy applies to a pod on the node's network.
hostNetwork: false
podAnnotations: {}
podLabels: {}

# A program to run in place of the image's `hostler`, with the same arguments.
command: []
# More flags for `hostler daemon`, such as --log-format=json.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
