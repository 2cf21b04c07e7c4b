# Prometheus alert rules for rdmad. The rules on rdmad_infiniband_* assume the default prefix of port metrics.
groups:
  - name: rdmad-devices
    rules:
      - alert: RdmadDown
        expr: up{job="rdmad"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "rdmad on {{ $labels.instance }} does not answer"
          description: "If it has stopped, new connections use TCP. Run rdmactl doctor on the host."

      # Only a port that was up in the last day, so that an uncabled one stays quiet.
      - alert: RdmadPortDown
        expr: rdmad_port_up == 0 and max_over_time(rdmad_port_up[1d]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} went down"
          description: "Check the cable and the switch, and on InfiniBand the subnet manager."

      - alert: RdmadDeviceLost
        expr: >-
          (max by (job, instance, device) (max_over_time(rdmad_device_info[1h])) unless on (job, instance, device) rdmad_device_info)
          and on (job, instance) up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} has gone from {{ $labels.instance }}"
          description: "It was removed, renamed or excluded within the last hour. Check dmesg."

      - alert: RdmadDeviceStale
        expr: rdmad_device_stale == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Reading the counters of {{ $labels.device }} on {{ $labels.instance }} hangs"
          description: "The driver or the firmware may be stuck. Check dmesg."

      - alert: RdmadDeviceResting
        expr: rdmad_device_resting == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} cannot create queue pairs"
          description: "Requests failed, and so did the daemon's own probe. Check the driver and the firmware."

      - alert: RdmadLinkFlapping
        expr: increase(rdmad_infiniband_link_downed_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The link of {{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} keeps dropping"
          description: "Reseat or replace the cable."

      - alert: RdmadLinkErrors
        expr: rate(rdmad_infiniband_symbol_error_total[5m]) > 0 or rate(rdmad_infiniband_port_errors_received_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} keeps receiving errors"
          description: "Check the cable and its transceivers."

  - name: rdmad-resources
    rules:
      - alert: RdmadDeviceNearlyFull
        expr: rdmad_device_objects / (rdmad_device_objects_limit > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its {{ $labels.kind }} limit"
          description: "rdmactl holders shows who has them."

      # Large requests start to shrink at three quarters of a budget.
      - alert: RdmadQueueMemoryTight
        expr: rdmad_queue_memory_used_bytes / rdmad_queue_memory_limit_bytes > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queues on {{ $labels.instance }} take {{ $value | humanizePercentage }} of their budget"
          description: "See rdmactl holders, or raise sizing.queue_memory."

      - alert: RdmadPoolTight
        expr: rdmad_pool_held_bytes / rdmad_pool_limit_bytes > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Holders on {{ $labels.instance }} have {{ $value | humanizePercentage }} of the pool"
          description: "See rdmactl pool, or raise pool.limit."

      # peer_declined is the echo of a fallback on the other host, which has its own alert.
      - alert: RdmadFallingBack
        expr: increase(rdmad_fallbacks_total{reason!="peer_declined"}[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.instance }} fell back to TCP: {{ $labels.reason }}"
          description: "The status page and rdmactl connections --transport tcp give the details."

      - alert: RdmadMadsDropped
        expr: increase(rdmad_mad_dropped_total[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Management datagrams were dropped on {{ $labels.device }} of {{ $labels.instance }}"
          description: "rdmactl mad list names the slow subscriber and the noisiest source."
