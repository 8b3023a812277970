# Alert rules for Prometheus. They expect the job name sluice, which the chart's PodMonitor sets.
groups:
  - name: sluice
    rules:
      - alert: SluiceDown
        expr: up{job="sluice"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: sluice does not answer on {{ $labels.instance }}.
          description: Either it is down, and Services keep their last known endpoints there, or it stands by for kube-proxy. `kubectl sluice status` says which.

      - alert: SluiceSourceFailing
        expr: sluice_source_errors > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: sluice on {{ $labels.instance }} cannot read Services and endpoints.
          description: It serves the last state that it knew. `sluice status` gives the cause.

      - alert: SluiceServiceNotApplied
        expr: sluice_failing_services > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A Service could not be put into the kernel on {{ $labels.instance }}.
          description: "`sluice status` and the Node's Events name it."

      - alert: SluiceMissingGrant
        expr: sluice_missing_grants > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: sluice on {{ $labels.instance }} may not read a kind of object that it needs.
          description: "`sluice status` names the grant, and what does not work without it."

      - alert: SluiceMapFilling
        expr: sluice_map_entries / sluice_map_capacity > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.map }} map on {{ $labels.instance }} is nearly full.
          description: A Service that does not fit is not served. A flow that does not fit goes direct, so raise --max-flows.

      - alert: SluiceRelayClosed
        expr: sluice_relay_open == 0 and ignoring (state) sluice_state{state="active"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The relay on {{ $labels.instance }} takes no new flows.
          description: They take the direct lane, without DNS retries or localhost NodePorts.

      - alert: SluiceRelayOverloaded
        expr: rate(sluice_relay_overloads_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The relay on {{ $labels.instance }} keeps reaching its limits.
          description: A high sluice_relay_delay_seconds means too little CPU time. Otherwise compare sluice_relay_active_flows with sluice_relay_capacity, and look for one busy client with `sluice flows`.

      - alert: SluiceEndpointsFailing
        expr: sluice_failing_endpoints > 0 or sluice_skipped_endpoints > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Ready endpoints do not accept connections from {{ $labels.instance }}.
          description: sluice sends clients to other endpoints, which hides the fault. `sluice services` shows which, since when and why.

      - alert: SluiceRepairsRepeat
        expr: increase(sluice_repairs_total[15m]) > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Something keeps removing sluice's {{ $labels.part }} on {{ $labels.instance }}.
          description: Traffic can fail until each repair. `sluice doctor` looks for the cause.

      - alert: SluiceTakeoverFailed
        expr: increase(sluice_takeovers_total{result="failed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A new sluice pod failed to take over {{ $labels.instance }}.
          description: The old pod still serves the node. The new pod's log says why.

      - alert: SluiceConnectionsFailing
        expr: sum without (cause) (rate(sluice_failed_flows_total[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Flows from {{ $labels.instance }} get no service from any endpoint.
          description: Clients see refusals, resets or timeouts. `sluice flows --failed` names the pods, the endpoints and the cause.

      - alert: SluiceRefusing
        expr: sum without (reason) (rate(sluice_refused_packets_total[5m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: sluice keeps refusing new flows on {{ $labels.instance }}.
          description: As a rule a Service has no ready endpoint. `sluice flows --failed` names it, and its clients.

      - alert: SluiceDropping
        expr: rate(sluice_dropped_packets_total{reason!="source-range"}[5m]) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: sluice keeps dropping packets on {{ $labels.instance }} ({{ $labels.reason }}).
          description: Their clients time out. `sluice flows --failed` names them, unless the reason is no-memory or unreadable.

      - alert: SluiceDNSUnanswered
        expr: rate(sluice_dns_unanswered_total[5m]) > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: DNS queries from {{ $labels.instance }} go unanswered.
          description: No DNS endpoint answered them. `sluice services kube-system/` shows which are failing.

      - alert: SluiceRelayShedding
        expr: sum without (reason) (rate(sluice_diverted_flows_total{reason=~"relay-behind|relay-silent|too-many-held"}[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The relay on {{ $labels.instance }} is shedding new flows.
          description: They go direct, without DNS retries. Give the pod more CPU time if sluice_relay_delay_seconds is high.
