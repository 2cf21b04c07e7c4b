# Prometheus alert rules for rdmad.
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

      # These follow the daemon's findings, so they last as long as the trouble does. An uncabled port is never lost.
      - alert: RdmadPortDown
        expr: rdmad_finding{id="port_lost", severity="failure", subject=~".+/.+"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.subject }} on {{ $labels.instance }} has worked, and is down"
          description: "Check the cable and the switch. If that was meant, run rdmactl health --clear {{ $labels.subject }}."

      - alert: RdmadDeviceLost
        expr: rdmad_finding{id="port_lost", severity="failure", subject!~".+/.+"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.subject }} has gone from {{ $labels.instance }}"
          description: "Check dmesg. If that was meant, run rdmactl health --clear {{ $labels.subject }}."

      - alert: RdmadNodeUnfit
        expr: rdmad_finding{id!~"port_lost|link_flapping|device_stuck", severity="failure"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Jobs will fail on {{ $labels.instance }}: {{ $labels.id }} of {{ $labels.subject }}"
          description: "rdmactl doctor on the host, or its status page, gives the evidence and the fix."

      - alert: RdmadNodeDegraded
        expr: rdmad_finding{id=~"acs_enabled|congested|counter_saturated|driver_error|firmware_mixed|gid_index_differs|pause_storm|pcie_degraded|pcie_errors|peer_memory_missing|port_slow", severity="warning"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Jobs may be slow on {{ $labels.instance }}: {{ $labels.id }} of {{ $labels.subject }}"
          description: "rdmactl doctor on the host, or its status page, gives the evidence and the fix."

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
        expr: rdmad_finding{id="link_flapping"}
        labels: {severity: warning}
        annotations:
          summary: "The link of {{ $labels.subject }} on {{ $labels.instance }} keeps dropping"
          description: "Reseat or replace the cable."

      # It is off for some seconds at each start.
      - alert: RdmadTracingOff
        expr: rdmad_finding{id="tracing_off"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "rdmad on {{ $labels.instance }} cannot see why programs die, or not fully"
          description: "rdmactl status on the host says what is missing."

      - alert: RdmadLinkErrors
        expr: rdmad_finding{id="errors_rising"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The error counters of {{ $labels.subject }} on {{ $labels.instance }} keep rising"
          description: "rdmactl doctor on the host names them. Check the cable and its transceivers."

  - name: rdmad-resources
    rules:
      - alert: RdmadDeviceNearlyFull
        expr: rdmad_device_objects / (rdmad_device_objects_limit > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its {{ $labels.kind }} limit"
          description: "rdmactl holders shows who has them."

      # Large requests start to shrink at three quarters of a budget, or of a user's share of it.
      - alert: RdmadQueueMemoryTight
        expr: rdmad_budget_used_ratio{budget="queue_memory"} > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Queues on {{ $labels.instance }} take {{ $value | humanizePercentage }} of their budget, or of one user's share"
          description: "See rdmactl holders, or raise sizing.queue_memory."

      - alert: RdmadPoolTight
        expr: rdmad_budget_used_ratio{budget="pool"} > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Holders on {{ $labels.instance }} have {{ $value | humanizePercentage }} of the pool, or of one user's share"
          description: "See rdmactl pool, or raise pool.limit."

      - alert: RdmadQuotaNearlyFull
        expr: rdmad_quota_used_ratio > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.quota }} on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its {{ $labels.resource }}"
          description: "rdmactl status and rdmactl holders show who has them."

      # A counter may be born with its first event, which increase() cannot see.
      # peer_declined is the echo of a fallback on the other host, which has its own alert.
      - alert: RdmadFallingBack
        expr: >-
          increase(rdmad_fallbacks_total{reason!="peer_declined"}[10m]) > 0
          or (rdmad_fallbacks_total{reason!="peer_declined"} > 0 unless rdmad_fallbacks_total offset 10m)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.instance }} fell back to TCP: {{ $labels.reason }}"
          description: "The status page and rdmactl connections --transport tcp give the details."

      - alert: RdmadCallsRefused
        expr: increase(rdmad_refusals_total[10m]) > 0 or (rdmad_refusals_total > 0 unless rdmad_refusals_total offset 10m)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Programs on {{ $labels.instance }} were refused {{ $labels.call }}: {{ $labels.cause }}"
          description: "rdmactl refusals names the job, the limit and the fix."

      - alert: RdmadMadsDropped
        expr: increase(rdmad_mad_dropped_total[10m]) > 0 or (rdmad_mad_dropped_total > 0 unless rdmad_mad_dropped_total offset 10m)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Management datagrams were dropped on {{ $labels.device }} of {{ $labels.instance }}"
          description: "rdmactl mad list names the slow subscriber and the noisiest source."

  - name: rdmad-fleet
    rules:
      # One alert for a job, which names the node that had trouble first.
      - alert: RdmadJobIncident
        expr: bottomk by (job_id) (1, rdmad_job_incident_timestamp_seconds) > time() - 900
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} had an incident, first on {{ $labels.instance }}: {{ $labels.cause }}"
          description: "rdmactl doctor --job {{ $labels.job_id }} tells its story, and with --nodes names the node at fault."

      - record: rdmad:boards
        expr: count by (board_id, firmware_version) (rdmad_infiniband_info{board_id!=""})

      - alert: RdmadFirmwareDiffers
        expr: >-
          count by (instance, board_id, firmware_version) (rdmad_infiniband_info)
          and on (board_id, firmware_version) (rdmad:boards < on (board_id) group_left max by (board_id) (rdmad:boards))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs firmware {{ $labels.firmware_version }} on {{ $labels.board_id }}, and most such boards do not"
          description: "Flash the fleet's version, and reset the adapters or reboot."

      - record: rdmad:active_port_rate_bytes_per_second
        expr: >-
          (rdmad_infiniband_rate_bytes_per_second and rdmad_infiniband_state_id == 4)
          * on (instance, device) group_left (board_id) rdmad_infiniband_info

      # Its like are the ports of the same name on the same board, in other nodes.
      - alert: RdmadRateDiffers
        expr: >-
          rdmad:active_port_rate_bytes_per_second < on (board_id, device, port) group_left
          quantile by (board_id, device, port) (0.5, rdmad:active_port_rate_bytes_per_second)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is slower than on most nodes"
          description: "Reseat or replace the cable, and check the switch port's speed."
