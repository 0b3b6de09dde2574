{{- if include "hostler.usesDra" . }}
{{- $name := include "hostler.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostler.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  # The policy below limits the writes to the daemon's own node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  # kubelet only names a claim, so the daemon must read which devices the scheduler chose.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # The node owns its slices, so that they are deleted with it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- if .Values.dra.readPods }}
  # Only a pod's spec says which container takes which request, and so which variables are right.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# RBAC cannot tell one node's daemon from another's, but a pod's token names the pod's node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-own-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-hostler
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - name: nodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    # An update cannot change a slice's driver or node.
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - expression: variables.slice.driver == "hostler" && variables.slice.?nodeName.orValue("") in variables.nodes
      message: Hostler may write only its own driver's slices for the node that it runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-own-slices
spec:
  policyName: {{ $name }}-own-slices
  validationActions: [Deny]
{{- end }}
