{{- /* Without its access, a daemon cannot withdraw its slices, and so would never offer a device. */}}
{{- if not (include "hostler.usesDra" .) }}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "hostler.name" .) }}
{{- if contains "\napi = \"dra\"\n" (dig "data" "hostler.toml" "" $installed) }}
{{- fail "this release runs with api=dra: set that again to keep it, or add --set dra.leaving=true to move to the device plugin" }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hostler.metadata" . | nindent 2 }}
data:
  hostler.toml: |
    {{- include "hostler.config" . | nindent 4 }}
