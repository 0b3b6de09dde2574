# All that the suite changes in examples/kubernetes/hostler.yaml.
resources: [hostler.yaml]
images:
  - {name: registry.example/hostler, newName: localhost/containerfile}
patches:
  - target: {kind: DaemonSet}
    patch: |
      # There is no pod network.
      - {op: add, path: /spec/template/spec/hostNetwork, value: true}
      # A simulation's state would go to a folder of another name.
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --state-dir=/var/lib/hostler}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --simulate=dgx1-v100}
