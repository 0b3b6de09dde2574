{{/* The name of every object. It is also the pods' label, so that releases select only their own. */}}
{{- define "hostler.name" -}}
{{ contains "hostler" .Release.Name | ternary .Release.Name (print .Release.Name "-hostler") }}
{{- end }}

{{- define "hostler.metadata" -}}
name: {{ include "hostler.name" . }}
namespace: {{ quote .Release.Namespace }}
{{- end }}

{{- define "hostler.label" -}}
app.kubernetes.io/name: {{ include "hostler.name" . }}
{{- end }}

{{- define "hostler.image" -}}
{{- $image := .Values.image }}
{{- $repository := required "image.repository is not set: push Hostler's image to your registry, and add --set image.repository=REGISTRY/hostler" $image.repository }}
{{- if regexMatch "[:@][^/]*$" $repository }}
{{- fail "image.repository ends in a tag or a digest: give that as image.tag or image.digest" }}
{{- end }}
{{- if $image.digest }}{{ $repository }}@{{ $image.digest }}
{{- else }}{{ $repository }}:{{ $image.tag | default (replace "+" "_" .Chart.AppVersion) }}
{{- end }}
{{- end }}

{{/* Not empty if the daemon calls the API server and registers as a DRA driver. */}}
{{- define "hostler.usesDra" -}}
{{ if or (eq .Values.api "dra") .Values.dra.leaving }}true{{ end }}
{{- end }}

{{/* The source of a folder's volume: its ConfigMaps and Secrets, or else `path` on the node. */}}
{{- define "hostler.folder" -}}
{{- if or .from.configMaps .from.secrets -}}
projected:
  defaultMode: 0600
  sources:
    {{- range .from.configMaps }}
    - configMap: {name: {{ quote . }}}
    {{- end }}
    {{- range .from.secrets }}
    - secret: {name: {{ quote . }}}
    {{- end }}
{{- else -}}
hostPath: {path: {{ .path }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
