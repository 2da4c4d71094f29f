# For Slurm nodes whose /etc/rdmashim/agent.env sets RDMASHIM_AGENT_METRICS.
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: rdmashim
    static_configs:
      - targets: ["node1:9477", "node2:9477"]
    # Prometheus has a label "job" of its own, and calls the Slurm job's "exported_job".
    metric_relabel_configs:
      - {source_labels: [exported_job], target_label: slurm_job}
      - {regex: exported_job, action: labeldrop}
