# For `promtool test rules`. Each node is well, or only briefly unwell, for half an hour, and then fails.
rule_files: [alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="sluice", instance="node1"}
        values: 1x29 0x29
    alert_rule_test:
      - { alertname: SluiceDown, eval_time: 2m }
      - { alertname: SluiceDown, eval_time: 29m }
      - alertname: SluiceDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, job: sluice, instance: node1 }
            exp_annotations:
              summary: sluice does not answer on node1.
              description: Either it is down, and Services keep their last known endpoints there, or it stands by for kube-proxy. `kubectl sluice status` says which.

  - interval: 1m
    input_series:
      - series: sluice_source_errors{job="sluice", instance="node1"}
        values: 1x3 0x25 1x29
    alert_rule_test:
      - { alertname: SluiceSourceFailing, eval_time: 2m }
      - { alertname: SluiceSourceFailing, eval_time: 29m }
      - alertname: SluiceSourceFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: critical, job: sluice, instance: node1 }
            exp_annotations:
              summary: sluice on node1 cannot read Services and endpoints.
              description: It serves the last state that it knew. `sluice status` gives the cause.

  - interval: 1m
    input_series:
      - series: sluice_failing_services{job="sluice", instance="node1"}
        values: 1x2 0x26 2x29
    alert_rule_test:
      - { alertname: SluiceServiceNotApplied, eval_time: 2m }
      - { alertname: SluiceServiceNotApplied, eval_time: 29m }
      - alertname: SluiceServiceNotApplied
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, job: sluice, instance: node1 }
            exp_annotations:
              summary: A Service could not be put into the kernel on node1.
              description: "`sluice status` and the Node's Events name it."

  - interval: 1m
    input_series:
      - series: sluice_missing_grants{job="sluice", instance="node1"}
        values: 0x29 2x29
    alert_rule_test:
      - { alertname: SluiceMissingGrant, eval_time: 2m }
      - { alertname: SluiceMissingGrant, eval_time: 29m }
      - alertname: SluiceMissingGrant
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: sluice on node1 may not read a kind of object that it needs.
              description: "`sluice status` names the grant, and what does not work without it."

  - interval: 1m
    input_series:
      - series: sluice_map_entries{job="sluice", instance="node1", map="flows"}
        values: 850x29 900x29
      - series: sluice_map_capacity{job="sluice", instance="node1", map="flows"}
        values: 1000x59
    alert_rule_test:
      - { alertname: SluiceMapFilling, eval_time: 2m }
      - { alertname: SluiceMapFilling, eval_time: 29m }
      - alertname: SluiceMapFilling
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1, map: flows }
            exp_annotations:
              summary: The flows map on node1 is nearly full.
              description: A Service that does not fit is not served. A flow that does not fit goes direct, so raise --max-flows.

  - interval: 1m
    input_series:
      - series: sluice_relay_open{job="sluice", instance="node1"}
        values: 0x59
      - series: sluice_state{job="sluice", instance="node1", state="active"}
        values: 0x29 1x29
    alert_rule_test:
      - { alertname: SluiceRelayClosed, eval_time: 2m }
      - { alertname: SluiceRelayClosed, eval_time: 29m }
      - alertname: SluiceRelayClosed
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: The relay on node1 takes no new flows.
              description: They take the direct lane, without DNS retries or localhost NodePorts.

  - interval: 1m
    input_series:
      - series: sluice_relay_overloads_total{job="sluice", instance="node1"}
        values: 0 1x28 1+5x29
    alert_rule_test:
      - { alertname: SluiceRelayOverloaded, eval_time: 2m }
      - { alertname: SluiceRelayOverloaded, eval_time: 29m }
      - alertname: SluiceRelayOverloaded
        eval_time: 55m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: The relay on node1 keeps reaching its limits.
              description: A high sluice_relay_delay_seconds means too little CPU time. Otherwise compare sluice_relay_active_flows with sluice_relay_capacity, and look for one busy client with `sluice flows`.

  - interval: 1m
    input_series:
      - series: sluice_failing_endpoints{job="sluice", instance="node1"}
        values: 1x5 0x23 1x29
      # With one connection every 2 s, an endpoint is set aside only now and then.
      - series: sluice_skipped_endpoints{job="sluice", instance="node1"}
        values: 0x39 1 0x3 1 0x15
    alert_rule_test:
      - { alertname: SluiceEndpointsFailing, eval_time: 2m }
      - { alertname: SluiceEndpointsFailing, eval_time: 29m }
      - alertname: SluiceEndpointsFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: Ready endpoints do not accept connections from node1.
              description: sluice sends clients to other endpoints, which hides the fault. `sluice services` shows which, since when and why.

  - interval: 1m
    input_series:
      - series: sluice_repairs_total{job="sluice", instance="node1", part="rule"}
        values: 0 1x28 1+1x29
    alert_rule_test:
      - { alertname: SluiceRepairsRepeat, eval_time: 2m }
      - { alertname: SluiceRepairsRepeat, eval_time: 29m }
      - alertname: SluiceRepairsRepeat
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1, part: rule }
            exp_annotations:
              summary: Something keeps removing sluice's rule on node1.
              description: Traffic can fail until each repair. `sluice doctor` looks for the cause.

  - interval: 1m
    input_series:
      - series: sluice_takeovers_total{job="sluice", instance="node1", result="failed"}
        values: 0x29 1x29
      - series: sluice_takeovers_total{job="sluice", instance="node1", result="succeeded"}
        values: 0+1x59
    alert_rule_test:
      - { alertname: SluiceTakeoverFailed, eval_time: 2m }
      - { alertname: SluiceTakeoverFailed, eval_time: 29m }
      - alertname: SluiceTakeoverFailed
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1, result: failed }
            exp_annotations:
              summary: A new sluice pod failed to take over node1.
              description: The old pod still serves the node. The new pod's log says why.

  - interval: 1m
    input_series:
      - series: sluice_failed_flows_total{job="sluice", instance="node1", cause="refused"}
        values: 0 100x28 100+30x29
    alert_rule_test:
      - { alertname: SluiceConnectionsFailing, eval_time: 4m }
      - { alertname: SluiceConnectionsFailing, eval_time: 29m }
      - alertname: SluiceConnectionsFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: Flows from node1 get no service from any endpoint.
              description: Clients see refusals, resets or timeouts. `sluice flows --failed` names the pods, the endpoints and the cause.

  - interval: 1m
    input_series:
      - series: sluice_refused_packets_total{job="sluice", instance="node1", reason="no-endpoints"}
        values: 0 100x28 100+30x29
    alert_rule_test:
      - { alertname: SluiceRefusing, eval_time: 4m }
      - { alertname: SluiceRefusing, eval_time: 29m }
      - alertname: SluiceRefusing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: sluice keeps refusing new flows on node1.
              description: As a rule a Service has no ready endpoint. `sluice flows --failed` names it, and its clients.

  - interval: 1m
    input_series:
      - series: sluice_dropped_packets_total{job="sluice", instance="node1", reason="table-full"}
        values: 0 100x28 100+30x29
    alert_rule_test:
      - { alertname: SluiceDropping, eval_time: 4m }
      - { alertname: SluiceDropping, eval_time: 29m }
      - alertname: SluiceDropping
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1, reason: table-full }
            exp_annotations:
              summary: sluice keeps dropping packets on node1 (table-full).
              description: Their clients time out. `sluice flows --failed` names them, unless the reason is no-memory or unreadable.

  - interval: 1m
    input_series:
      - series: sluice_dns_unanswered_total{job="sluice", instance="node1"}
        values: 0 100x28 100+30x29
    alert_rule_test:
      - { alertname: SluiceDNSUnanswered, eval_time: 4m }
      - { alertname: SluiceDNSUnanswered, eval_time: 29m }
      - alertname: SluiceDNSUnanswered
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: critical, job: sluice, instance: node1 }
            exp_annotations:
              summary: DNS queries from node1 go unanswered.
              description: No DNS endpoint answered them. `sluice services kube-system/` shows which are failing.

  - interval: 1m
    input_series:
      - series: sluice_diverted_flows_total{job="sluice", instance="node1", reason="relay-behind"}
        values: 0 100x28 100+30x29
    alert_rule_test:
      - { alertname: SluiceRelayShedding, eval_time: 4m }
      - { alertname: SluiceRelayShedding, eval_time: 29m }
      - alertname: SluiceRelayShedding
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, job: sluice, instance: node1 }
            exp_annotations:
              summary: The relay on node1 is shedding new flows.
              description: They go direct, without DNS retries. Give the pod more CPU time if sluice_relay_delay_seconds is high.
