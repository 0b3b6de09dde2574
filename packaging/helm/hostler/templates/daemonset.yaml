{{- $usesDra := include "hostler.usesDra" . }}
{{- $kubelet := clean .Values.kubeletDir }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if .Values.restartOnChange }}
{{- $_ := set $annotations "checksum/config" (include "hostler.config" . | sha256sum) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hostler.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: { {{- include "hostler.label" . }}}
  updateStrategy:
    type: RollingUpdate
    # A node's state folder admits one daemon, so the old pod must go first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- merge (include "hostler.label" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- range $key, $value := pick .Values "affinity" "hostNetwork" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      # The driver and the socket name processes by the node's numbers.
      hostPID: true
      {{- if $usesDra }}
      serviceAccountName: {{ include "hostler.name" . }}
      {{- else }}
      # It talks only to kubelet's sockets.
      automountServiceAccountToken: false
      # Named, because the API server brings back an account whose name is only left out.
      serviceAccountName: default
      {{- end }}
      enableServiceLinks: false
      containers:
        - name: hostler
          image: {{ include "hostler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.command }}
          command: {{ toJson . }}
          {{- end }}
          args: {{ prepend (.Values.extraArgs | default list) "daemon" | toJson }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          securityContext:
            # Nothing less opens every device and the kernel log, and sees the node's cgroups.
            privileged: true
            readOnlyRootFilesystem: true
          # The default would leave a file in the node's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- end }}
          # Over the Unix socket, since others can crowd the port and so have the daemon killed.
          # The first start on a node compiles the plugins.
          startupProbe:
            exec: {command: [hostler, ping]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            exec: {command: [hostler, ping]}
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            {{- if .Values.restartOnChange }}
            # kubelet does not update this file, so a change reaches a node only with its new pod.
            - {name: config, mountPath: /etc/hostler/hostler.toml, subPath: hostler.toml, readOnly: true}
            {{- else }}
            # As a folder: kubelet does not update a file that is mounted by subPath.
            - {name: config, mountPath: /etc/hostler, readOnly: true}
            {{- end }}
            - {name: drop-ins, mountPath: /etc/hostler/conf.d, readOnly: true}
            - {name: plugins, mountPath: /etc/hostler/plugins, readOnly: true}
            - {name: state, mountPath: /var/lib/hostler}
            - {name: socket, mountPath: /run/hostler}
            {{- if $usesDra }}
            - {name: registry, mountPath: {{ print $kubelet "/plugins_registry" | quote }}}
            {{- end }}
            - {name: device-plugins, mountPath: {{ print $kubelet "/device-plugins" | quote }}}
            - {name: pod-resources, mountPath: {{ print $kubelet "/pod-resources" | quote }}, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: labels, mountPath: /etc/kubernetes/node-feature-discovery/features.d}
            - {name: dev, mountPath: /dev}
            - {name: sys, mountPath: /sys}
            # It follows the node's mounts, since a driver's container may come later.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- if .Values.nodeAccounts }}
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: groups, mountPath: /etc/group, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "hostler.name" . }}}
        - name: drop-ins
          {{- include "hostler.folder" (dict "from" .Values.dropIns "path" "/etc/hostler/conf.d") | nindent 10 }}
        - name: plugins
          {{- include "hostler.folder" (dict "from" .Values.plugins "path" "/etc/hostler/plugins") | nindent 10 }}
        # At their usual paths, so that leases outlive the pod and `hostler` works on the node.
        - name: state
          hostPath: {path: /var/lib/hostler, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/hostler, type: DirectoryOrCreate}
        {{- if $usesDra }}
        # kubelet finds the DRA driver through a socket here.
        - name: registry
          hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}
        {{- end }}
        # The folders and not their sockets, which kubelet makes anew when it restarts.
        - name: device-plugins
          hostPath: {path: {{ print $kubelet "/device-plugins" | quote }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ print $kubelet "/pod-resources" | quote }}, type: Directory}
        # Read by the container runtime.
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        # Read by Node Feature Discovery.
        - name: labels
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d, type: DirectoryOrCreate}
        # The kernel log, and device nodes that appear after the pod has started.
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # The node's own view of its NICs, and the cgroups and pinned filters of people's jobs.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        # The driver's files, for the daemon and for pods.
        - name: host
          hostPath: {path: /, type: Directory}
        {{- if .Values.nodeAccounts }}
        # The names of people who run jobs on the node. Leave both out if nobody does.
        - name: users
          hostPath: {path: /etc/passwd, type: File}
        - name: groups
          hostPath: {path: /etc/group, type: File}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
