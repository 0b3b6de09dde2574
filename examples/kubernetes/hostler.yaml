# Hostler as a device plugin. Set the image, then: kubectl apply --filename hostler.yaml
# `cargo xtask chart` writes this file from the Helm chart in packaging/helm/hostler.

apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hostler
  namespace: "kube-system"
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hostler}
  policyTypes: [Ingress]
  ingress:
    - from:
        # The namespace that your Prometheus runs in.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports: [{port: metrics}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hostler
  namespace: "kube-system"
data:
  hostler.toml: |
    listen = "0.0.0.0:9477"
    listen-details = false

    [driver]
    root = "/"
    seen-at = "/host"

    [kubernetes]
    api = "device-plugin"
    kubelet-dir = "/var/lib/kubelet"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostler
  namespace: "kube-system"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hostler}
  updateStrategy:
    type: RollingUpdate
    # A node's state folder admits one daemon, so the old pod must go first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostler
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      # The driver and the socket name processes by the node's numbers.
      hostPID: true
      # It talks only to kubelet's sockets.
      automountServiceAccountToken: false
      # Named, because the API server brings back an account whose name is only left out.
      serviceAccountName: default
      enableServiceLinks: false
      containers:
        - name: hostler
          image: "registry.example/hostler:0.2.0"
          imagePullPolicy: IfNotPresent
          args: ["daemon"]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            # Nothing less opens every device and the kernel log, and sees the node's cgroups.
            privileged: true
            readOnlyRootFilesystem: true
          # The default would leave a file in the node's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: metrics, containerPort: 9477}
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
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          volumeMounts:
            # As a folder: kubelet does not update a file that is mounted by subPath.
            - {name: config, mountPath: /etc/hostler, readOnly: true}
            - {name: drop-ins, mountPath: /etc/hostler/conf.d, readOnly: true}
            - {name: plugins, mountPath: /etc/hostler/plugins, readOnly: true}
            - {name: state, mountPath: /var/lib/hostler}
            - {name: socket, mountPath: /run/hostler}
            - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins"}
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: labels, mountPath: /etc/kubernetes/node-feature-discovery/features.d}
            - {name: dev, mountPath: /dev}
            - {name: sys, mountPath: /sys}
            # It follows the node's mounts, since a driver's container may come later.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: groups, mountPath: /etc/group, readOnly: true}
      volumes:
        - name: config
          configMap: {name: hostler}
        - name: drop-ins
          hostPath: {path: /etc/hostler/conf.d, type: DirectoryOrCreate}
        - name: plugins
          hostPath: {path: /etc/hostler/plugins, type: DirectoryOrCreate}
        # At their usual paths, so that leases outlive the pod and `hostler` works on the node.
        - name: state
          hostPath: {path: /var/lib/hostler, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/hostler, type: DirectoryOrCreate}
        # The folders and not their sockets, which kubelet makes anew when it restarts.
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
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
        # The names of people who run jobs on the node. Leave both out if nobody does.
        - name: users
          hostPath: {path: /etc/passwd, type: File}
        - name: groups
          hostPath: {path: /etc/group, type: File}
