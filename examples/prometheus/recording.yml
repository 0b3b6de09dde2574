# The cluster's totals. A node that stops answering drops out of them at its next scrape.
groups:
  - name: hostler-capacity
    rules:
      - record: cluster:hostler_capacity_devices:sum
        expr: sum by (resource, class) (hostler_resource_capacity_devices)
      - record: cluster:hostler_allocated_devices:sum
        expr: sum by (resource, class) (hostler_resource_allocated_devices)
      - record: cluster:hostler_available_devices:sum
        expr: sum by (resource, class) (hostler_resource_available_devices)
      - record: cluster:hostler_devices:sum
        expr: sum by (resource, health) (hostler_devices)
      # Leased or occupied. A resource with no capacity has no ratio, rather than NaN.
      - record: cluster:hostler_taken:ratio
        expr: 1 - cluster:hostler_available_devices:sum / (cluster:hostler_capacity_devices:sum > 0)

  - name: hostler-utilisation
    rules:
      # Means over devices, so that a large node counts for more than a small one, and a device
      # that cannot be read counts for nothing.
      - record: cluster:hostler_utilisation:ratio
        expr: |
          sum by (resource, class) (hostler_resource_utilisation_ratio * hostler_resource_measured_devices)
            / sum by (resource, class) (hostler_resource_measured_devices)
      - record: node:hostler_utilisation:ratio
        expr: |
          sum by (instance, class) (hostler_resource_utilisation_ratio * hostler_resource_measured_devices)
            / sum by (instance, class) (hostler_resource_measured_devices)

  - name: hostler-queues
    rules:
      - record: queue:hostler_held_devices:sum
        expr: sum by (queue, resource, class) (hostler_queue_held_devices)
      - record: queue:hostler_wanted_devices:sum
        expr: sum by (queue, class) (hostler_queue_wanted_devices)
      # How much of what a queue holds it uses.
      - record: queue:hostler_efficiency:ratio_rate5m
        expr: |
          sum by (queue, resource) (rate(hostler_queue_used_seconds_total[5m]))
            / (sum by (queue, resource) (rate(hostler_queue_measured_seconds_total[5m])) > 0)
