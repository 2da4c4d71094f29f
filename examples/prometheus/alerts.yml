groups:
  - name: rdmashim
    rules:
      # A job may leave some connections idle, so this asks that none of them moves.
      - alert: RdmaJobStalled
        expr: >
          rdmashim_stalled_connections > 0
          and rdmashim_sent_packets_per_second + rdmashim_received_packets_per_second == 0
        for: 10m
        annotations:
          summary: "Sandbox {{ $labels.sandbox }} on {{ $labels.instance }} has stopped communicating."
      - alert: RdmaConnectionsFailed
        expr: rdmashim_connections{state="error"} > 0
        for: 5m
        annotations:
          summary: "Sandbox {{ $labels.sandbox }} has {{ $value }} QPs that have failed or were cut."
      - alert: RdmaQuotaNearlyUsed
        expr: rdmashim_used / (rdmashim_limit > 0) > 0.9
        for: 10m
        annotations:
          summary: "Sandbox {{ $labels.sandbox }} is near its limit on {{ $labels.resource }}."
      # A counter appears only with its first refusal, which increase() alone would miss.
      - alert: RdmaCommandsRefused
        expr: >
          increase(rdmashim_refusals_total[10m]) > 0
          or rdmashim_refusals_total unless rdmashim_refusals_total offset 10m
        annotations:
          summary: "Sandbox {{ $labels.sandbox }} was refused under {{ $labels.rule }}."
      - alert: RdmashimBrokerDead
        expr: rdmashim_broker_dead == 1
        annotations:
          summary: "The broker of sandbox {{ $labels.sandbox }} has died; start the job again."
      - alert: RdmashimBrokerUnreachable
        expr: rdmashim_broker_unreachable == 1
        for: 5m
        annotations:
          summary: "The broker of sandbox {{ $labels.sandbox }} does not answer; rdmashim status says why."
