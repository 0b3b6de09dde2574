# promtool test rules tests.yml
rule_files: [recording.yml, alerts.yml]

tests:
  - name: a resource with no capacity, or no reading, has no ratio and spoils no other
    interval: 1m
    input_series:
      - { series: 'hostler_resource_capacity_devices{instance="a", resource="gpu"}', values: 8x2 }
      - { series: 'hostler_resource_available_devices{instance="a", resource="gpu"}', values: 2x2 }
      - { series: 'hostler_resource_capacity_devices{instance="a", resource="nic"}', values: 0x2 }
      - { series: 'hostler_resource_available_devices{instance="a", resource="nic"}', values: 0x2 }
      - { series: 'hostler_resource_measured_devices{instance="a", resource="nic"}', values: 0x2 }
      - { series: 'hostler_resource_measured_devices{instance="a", resource="gpu"}', values: 6x2 }
      - { series: 'hostler_resource_utilisation_ratio{instance="a", resource="gpu"}', values: 0.5x2 }
      - { series: 'hostler_resource_measured_devices{instance="b", resource="gpu"}', values: 2x2 }
      - { series: 'hostler_resource_utilisation_ratio{instance="b", resource="gpu"}', values: 1x2 }
    promql_expr_test:
      - expr: cluster:hostler_taken:ratio
        eval_time: 1m
        exp_samples:
          - { labels: 'cluster:hostler_taken:ratio{resource="gpu"}', value: 0.75 }
      - expr: cluster:hostler_utilisation:ratio
        eval_time: 1m
        exp_samples:
          - { labels: 'cluster:hostler_utilisation:ratio{resource="gpu"}', value: 0.625 }

  - interval: 1m
    input_series:
      - series: 'hostler_device_health{instance="a", device="x", resource="gpu", index="3", health="unhealthy", reason="XID 79"}'
        values: 1x30
      - series: 'hostler_device_health{instance="a", device="y", resource="gpu", index="4", health="healthy"}'
        values: 1x30
    alert_rule_test:
      - alertname: HostlerDeviceUnhealthy
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, device: x, resource: gpu, index: "3", health: unhealthy }
            exp_annotations:
              summary: "gpu 3 on a is unhealthy: XID 79"

  - interval: 1m
    input_series:
      - series: 'hostler_device_health{instance="a", resource="gpu", index="3", health="unknown", reason="no answer"}'
        values: 1x9 stale
      - series: 'hostler_device_health{instance="a", resource="gpu", index="3", health="degraded", reason="it is hot"}'
        values: _x10 1x20
    alert_rule_test:
      - { alertname: HostlerDeviceDoubtful, eval_time: 14m }
      - alertname: HostlerDeviceDoubtful
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, resource: gpu, index: "3" }
            exp_annotations:
              summary: "gpu 3 on a is degraded or cannot be checked"

  - interval: 1m
    input_series:
      - series: 'hostler_device_reading_total{instance="a", resource="gpu", index="3", reading="ecc-uncorrected-total"}'
        values: 2x5 3x20
      - series: 'hostler_device_reading_total{instance="a", resource="gpu", index="3", reading="ecc-corrected-total"}'
        values: 0+5x30
    alert_rule_test:
      - { alertname: HostlerDeviceErrors, eval_time: 5m }
      - alertname: HostlerDeviceErrors
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, resource: gpu, index: "3", reading: ecc-uncorrected-total }
            exp_annotations:
              summary: "ecc-uncorrected-total of gpu 3 on a has risen"

  - interval: 1m
    input_series:
      - series: 'hostler_device_info{instance="a", device="x", resource="gpu", index="3"}'
        values: 1x2 stale
      - series: 'hostler_device_info{instance="a", device="y", resource="gpu", index="4"}'
        values: 1x30
      - series: 'hostler_device_info{instance="a", device="partition", parent="y"}'
        values: 1x2 stale
      - series: 'hostler_maintenance{instance="a"}'
        values: 0x30
      - series: 'hostler_device_info{instance="down", device="z"}'
        values: 1x2 stale
    alert_rule_test:
      - { alertname: HostlerDeviceVanished, eval_time: 7m }
      - alertname: HostlerDeviceVanished
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, device: x, resource: gpu, index: "3" }
            exp_annotations:
              summary: "gpu 3 on a is no longer found"

  - interval: 1m
    input_series:
      - series: 'hostler_device_state{instance="a", resource="gpu", index="3", state="occupied"}'
        values: 1x30
    alert_rule_test:
      - { alertname: HostlerDeviceOccupied, eval_time: 14m }
      - alertname: HostlerDeviceOccupied
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, resource: gpu, index: "3", state: occupied }
            exp_annotations:
              summary: "A process without a lease computes on gpu 3 on a"

  - interval: 1m
    input_series:
      - series: 'hostler_lease_idle{instance="a", lease="7", user="1000"}'
        values: 0x2 1x5
    alert_rule_test:
      - { alertname: HostlerLeaseIdle, eval_time: 2m }
      - alertname: HostlerLeaseIdle
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, lease: "7", user: "1000" }
            exp_annotations:
              summary: "Lease 7 of 1000 on a leaves its devices idle"

  - interval: 1m
    input_series:
      - series: 'hostler_leases{instance="a", state="releasing"}'
        values: 0 1x30
      - series: 'hostler_leases{instance="a", state="active"}'
        values: 1x30
    alert_rule_test:
      - { alertname: HostlerLeaseStuck, eval_time: 15m }
      - alertname: HostlerLeaseStuck
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, state: releasing }
            exp_annotations:
              summary: "A lease on a has ended, but a process keeps its devices; see `hostler leases`"

  - interval: 1m
    input_series:
      - series: 'hostler_queue_longest_wait_seconds{instance="a", queue="lab"}'
        values: 86300+60x5
    alert_rule_test:
      - { alertname: HostlerLongWait, eval_time: 1m }
      - alertname: HostlerLongWait
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: info, instance: a, queue: lab }
            exp_annotations:
              summary: "A request in queue lab on a has waited over a day"

  - interval: 1m
    input_series:
      - series: 'hostler_queue_late_bookings{instance="a", queue="lab"}'
        values: 0 1x10
      - series: 'hostler_queue_late_bookings{instance="b", queue="lab"}'
        values: 0 1 1 0x8
    alert_rule_test:
      - { alertname: HostlerBookingLate, eval_time: 5m }
      - alertname: HostlerBookingLate
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, queue: lab }
            exp_annotations:
              summary: "A booking in queue lab on a is due, but lacks its devices; see `hostler doctor`"

  - interval: 1m
    input_series:
      - series: 'up{instance="a", job="hostler"}'
        values: 1 0x10
      - series: 'up{instance="a", job="other"}'
        values: 0x10
    alert_rule_test:
      - { alertname: HostlerNodeDown, eval_time: 5m }
      - alertname: HostlerNodeDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, job: hostler }
            exp_annotations:
              summary: "Hostler on a does not answer; its jobs keep running, but none starts"

  - interval: 1m
    input_series:
      - series: 'hostler_store_failing{instance="a"}'
        values: 0x2 1x5
    alert_rule_test:
      - { alertname: HostlerStoreFailing, eval_time: 2m }
      - alertname: HostlerStoreFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: "Hostler on a cannot write its store, and grants nothing"

  - interval: 1m
    input_series:
      - series: 'hostler_node_info{instance="a", isolation="advisory"}'
        values: 1x5
      - series: 'hostler_node_info{instance="b", isolation="advisory", simulation="mixed"}'
        values: 1x5
      - series: 'hostler_node_info{instance="c", isolation="confined"}'
        values: 1x5
    alert_rule_test:
      - alertname: HostlerNotIsolating
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, isolation: advisory }
            exp_annotations:
              summary: "Nothing keeps jobs on a to their devices; see `hostler status`"

  - interval: 1m
    input_series:
      - series: 'hostler_config_refused{instance="a"}'
        values: 0 1x10
    alert_rule_test:
      - { alertname: HostlerConfigRefused, eval_time: 5m }
      - alertname: HostlerConfigRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "The configuration file on a is not in force; see `hostler config check`"

  - interval: 1m
    input_series:
      - series: 'hostler_plugin_refused{instance="a", file="acme.wasm"}'
        values: 0 1x10
      - series: 'hostler_plugin_failing{instance="a", plugin="nvidia"}'
        values: 0 1 0x10
    alert_rule_test:
      - { alertname: HostlerPluginTrouble, eval_time: 5m }
      - alertname: HostlerPluginTrouble
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, file: acme.wasm }
            exp_annotations:
              summary: "Plugin acme.wasm on a fails or was refused; see `hostler plugin list`"

  - interval: 1m
    input_series:
      - series: 'hostler_policy_fallbacks_total{instance="a", kind="placement", policy="spread"}'
        values: 0x2 1x20
    alert_rule_test:
      - { alertname: HostlerPolicyFallsBack, eval_time: 2m }
      - alertname: HostlerPolicyFallsBack
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, kind: placement, policy: spread }
            exp_annotations:
              summary: "The host on a stands in for the placement policy spread"
