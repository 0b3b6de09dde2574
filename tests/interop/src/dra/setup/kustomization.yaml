# All that the suite changes in examples/kubernetes/dra/.
resources: [hostler.yaml, classes.yaml]
images:
  - {name: registry.example/hostler, newName: localhost/base, newTag: "1"}
patches:
  - target: {kind: DaemonSet}
    patch: |
      # There is no pod network.
      - {op: add, path: /spec/template/spec/hostNetwork, value: true}
      - {op: add, path: /spec/template/spec/containers/0/command, value: [sh, /host/var/lib/cluster/daemon.sh]}
      # The node's binary saves building an image, which the suite `kubernetes` tests.
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: binary, hostPath: {path: /usr/local/bin}}}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: binary, mountPath: /usr/local/bin}}
