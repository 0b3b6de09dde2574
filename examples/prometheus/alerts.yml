groups:
  - name: hostler-devices
    rules:
      # Without the reason, which may change while the fault lasts.
      - alert: HostlerDeviceUnhealthy
        expr: max without (reason) (hostler_device_health{health="unhealthy"})
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.resource }} {{ $labels.index }} on {{ $labels.instance }} is unhealthy:
            {{ range printf "hostler_device_health{instance=%q, device=%q}" $labels.instance $labels.device | query }}{{ .Labels.reason }}{{ end }}
      - alert: HostlerDeviceDoubtful
        expr: max without (health, reason) (hostler_device_health{health=~"degraded|unknown"})
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.resource }} {{ $labels.index }} on {{ $labels.instance }} is degraded or cannot be checked"
      - alert: HostlerDeviceErrors
        expr: increase(hostler_device_reading_total{reading=~"(ecc-uncorrected|uncorrectable-errors|pcie-fatal-errors)-total"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.reading }} of {{ $labels.resource }} {{ $labels.index }} on {{ $labels.instance }} has risen"
      - alert: HostlerDeviceVanished
        expr: |
          max without (class, model, pci, numa_node, parent, plugin) (max_over_time(hostler_device_info{parent=""}[1h]))
            unless on (instance, device) hostler_device_info
            and on (instance) hostler_maintenance == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.resource }} {{ $labels.index }} on {{ $labels.instance }} is no longer found"
      - alert: HostlerDeviceOccupied
        expr: hostler_device_state{state="occupied"}
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "A process without a lease computes on {{ $labels.resource }} {{ $labels.index }} on {{ $labels.instance }}"

  - name: hostler-leases
    rules:
      - alert: HostlerLeaseIdle
        expr: hostler_lease_idle == 1
        labels: { severity: info }
        annotations:
          summary: "Lease {{ $labels.lease }} of {{ $labels.user }} on {{ $labels.instance }} leaves its devices idle"
      - alert: HostlerLeaseStuck
        expr: hostler_leases{state="releasing"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A lease on {{ $labels.instance }} has ended, but a process keeps its devices; see `hostler leases`"
      # A booking is no waiter, however long ago it was made.
      - alert: HostlerLongWait
        expr: hostler_queue_longest_wait_seconds > 24 * 3600
        labels: { severity: info }
        annotations:
          summary: "A request in queue {{ $labels.queue }} on {{ $labels.instance }} has waited over a day"
      - alert: HostlerBookingLate
        expr: hostler_queue_late_bookings > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A booking in queue {{ $labels.queue }} on {{ $labels.instance }} is due, but lacks its devices; see `hostler doctor`"

  - name: hostler-nodes
    rules:
      - alert: HostlerNodeDown
        expr: up{job="hostler"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Hostler on {{ $labels.instance }} does not answer; its jobs keep running, but none starts"
      - alert: HostlerStoreFailing
        expr: hostler_store_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Hostler on {{ $labels.instance }} cannot write its store, and grants nothing"
      - alert: HostlerNotIsolating
        expr: hostler_node_info{isolation="advisory", simulation=""}
        labels: { severity: warning }
        annotations:
          summary: "Nothing keeps jobs on {{ $labels.instance }} to their devices; see `hostler status`"
      - alert: HostlerConfigRefused
        expr: hostler_config_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The configuration file on {{ $labels.instance }} is not in force; see `hostler config check`"
      - alert: HostlerPluginTrouble
        expr: hostler_plugin_failing == 1 or hostler_plugin_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ or $labels.plugin $labels.file }} on {{ $labels.instance }} fails or was refused; see `hostler plugin list`"
      - alert: HostlerPolicyFallsBack
        expr: increase(hostler_policy_fallbacks_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The host on {{ $labels.instance }} stands in for the {{ $labels.kind }} policy {{ $labels.policy }}"
