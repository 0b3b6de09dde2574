{{- with .Values.metrics }}
{{- if and .enabled .networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hostler.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels: { {{- include "hostler.label" $ }}}
  policyTypes: [Ingress]
  {{- /* A rule with an empty `from` would admit everybody. */}}
  {{- with .networkPolicy.namespaces }}
  ingress:
    - from:
        # The namespace that your Prometheus runs in.
        {{- range . }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
      ports: [{port: metrics}]
  {{- end }}
{{- end }}
{{- if and .enabled .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "hostler.metadata" $ | nindent 2 }}
  labels: {{ toJson (.podMonitor.labels | default dict) }}
spec:
  selector:
    matchLabels: { {{- include "hostler.label" $ }}}
  podMetricsEndpoints:
    - port: metrics
      # A lease's namespace, pod and container must not give way to the daemon's own.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
{{- end }}
