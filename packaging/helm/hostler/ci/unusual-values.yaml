# Most values away from their defaults, and text that means something in YAML, TOML or a template.
image: {repository: "registry.example:5000/hostler", tag: "1.10", pullSecrets: ["123"]}
config:
  fence: {mode: "off"}
  leases: {per-user: 1000000}
  kubernetes:
    replicas: {nvidia.com/gpu: 4, "0": 2}
  notify:
    pager:
      program: /bin/true
      arguments: ["a \"b\" 'c' \\ # d", "e\n[fence]\n---\nf: g", "{{ .Release.Name }}", "<é\t\x7f\N😀>", ""]
restartOnChange: false
maxUnavailable: 10%
driverRoot: /run/nvidia/driver/
kubeletDir: "/data/k8s: {a, b}"
nodeAccounts: false
plugins: {configMaps: [plugins]}
dropIns: {configMaps: [grants], secrets: [webhooks]}
metrics:
  address: "::"
  port: 19477
  details: true
  networkPolicy: {namespaces: []}
  podMonitor: {enabled: true, labels: {release: "true"}}
nodeSelector: {nvidia.com/gpu.present: "true"}
tolerations: [{key: nvidia.com/gpu, operator: Exists}]
hostNetwork: true
podAnnotations: {note: "a: b"}
podLabels: {team: "007"}
extraArgs: [--log-format=json]
extraEnv: [{name: TZ, value: Europe/Oslo}]
extraVolumes: [{name: tools, hostPath: {path: /opt/acme}}]
extraVolumeMounts: [{name: tools, mountPath: /opt/acme}]
