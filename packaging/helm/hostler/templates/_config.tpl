{{/* The text of hostler.toml: `config`, and the keys that must agree with the pod. */}}
{{- define "hostler.config" -}}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- $owned := dict
  "listen" "use metrics.address and metrics.port"
  "listen-details" "use metrics.details"
  "driver.root" "use driverRoot"
  "driver.seen-at" "use driverRoot"
  "kubernetes.api" "use api"
  "kubernetes.kubelet-dir" "use kubeletDir"
  "kubernetes.node-name" "each daemon takes the name of its pod's node"
  "plugin-dir" "use plugins.configMaps, or the node's /etc/hostler/plugins"
  "socket" "the probes and the node's users look for it in /run/hostler"
  "state-dir" "leases outlive the pod only in the node's /var/lib/hostler" }}
{{- range $key, $advice := $owned }}
{{- $path := splitList "." $key }}
{{- $table := eq (len $path) 1 | ternary $config (get $config (first $path) | default dict) }}
{{- if not (kindIs "invalid" (index $table (last $path))) }}
{{- fail (printf "config.%s cannot be set: %s" $key $advice) }}
{{- end }}
{{- end }}

{{- with .Values.metrics }}
{{- if .enabled }}
{{- $host := contains ":" .address | ternary (printf "[%s]" .address) .address }}
{{- $_ := set $config "listen" (printf "%s:%d" $host (int .port)) }}
{{- $_ := set $config "listen-details" .details }}
{{- end }}
{{- end }}
{{- $root := clean .Values.driverRoot }}
{{- $_ := set $config "driver" (dict "root" $root "seen-at" (clean (print "/host" $root))) }}
{{- $kubernetes := $config.kubernetes | default dict }}
{{- if and (eq .Values.api "dra") $kubernetes.replicas }}
{{- fail "config.kubernetes.replicas is for the device plugin: with DRA, use config.sharing" }}
{{- end }}
{{- $_ := set $kubernetes "api" .Values.api }}
{{- $_ := set $kubernetes "kubelet-dir" (clean .Values.kubeletDir) }}
{{- $_ := set $config "kubernetes" $kubernetes }}
{{- include "hostler.toml.table" (dict "path" list "table" $config) | trim }}
{{- end }}

{{/* Helm's own toToml is not used, because it writes each whole number of a values file as 4.0. */}}
{{- define "hostler.toml.table" -}}
{{- if .path }}

[{{ join "." .path }}]
{{- end }}
{{- range $key, $value := .table }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
{{ include "hostler.toml.key" $key }} = {{ include "hostler.toml.value" $value }}
{{- end }}
{{- end }}
{{- range $key, $value := .table }}
{{- if kindIs "map" $value }}
{{- include "hostler.toml.table" (dict "path" (append $.path (include "hostler.toml.key" $key)) "table" $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "hostler.toml.key" -}}
{{ regexMatch "^[A-Za-z0-9_-]+$" . | ternary . (include "hostler.toml.value" .) }}
{{- end }}

{{- define "hostler.toml.value" -}}
{{- $parts := list }}
{{- if kindIs "slice" . }}
{{- range . }}
{{- $parts = append $parts (include "hostler.toml.value" .) }}
{{- end }}
{{- printf "[%s]" (join ", " $parts) }}
{{- else if kindIs "map" . }}
{{- range $key, $value := . }}
{{- $parts = append $parts (printf "%s = %s" (include "hostler.toml.key" $key) (include "hostler.toml.value" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $parts) }}
{{- else if kindIs "invalid" . }}
{{- fail "a list in config has an empty item or a null, which TOML cannot express" }}
{{- else }}
{{- /* JSON's scalars are TOML's too. TOML forbids a raw DEL, and YAML takes NEL for a line break. */}}
{{- toJson . | replace "\u007f" "\\u007f" | replace "\u0085" "\\u0085" }}
{{- end }}
{{- end }}
