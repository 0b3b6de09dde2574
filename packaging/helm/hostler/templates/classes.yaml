{{- if eq .Values.api "dra" }}
{{- range $name, $class := .Values.dra.classes }}
{{- if kindIs "map" $class }}
{{- $expression := `device.driver == "hostler"` }}
{{- range $attribute, $value := pick $class "class" "resource" }}
{{- if $value }}
{{- $expression = printf `%s && device.attributes["hostler"].%s == %s` $expression $attribute (toJson $value) }}
{{- end }}
{{- end }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ quote $name }}
spec:
  {{- with $class.extendedResourceName }}
  extendedResourceName: {{ quote . }}
  {{- end }}
  selectors:
    - cel:
        expression: |-
          {{ $expression }}
{{- end }}
{{- end }}
{{- end }}
