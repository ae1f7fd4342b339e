# Prometheus rules for the metrics on port 10281 of each node.
groups:
- name: kubetide
  rules:
  - alert: KubetideDutyFailed
    expr: kubetide_maintenance_failed == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The duty {{ $labels.duty }} has failed on {{ $labels.instance }}. For the cause, run: kubetide doctor"
  - alert: KubetideTimerStopped
    expr: time() - kubetide_maintenance_last_run_timestamp_seconds > 3 * 3600
    labels: {severity: warning}
    annotations:
      summary: "kubetide maintain has not run on {{ $labels.instance }} for hours. Run there: kubetide maintain --install"
  - alert: KubetideBackupOverdue
    expr: |
      time() - max without (instance, node, pod) (kubetide_maintenance_last_success_timestamp_seconds{duty="backup"})
        > ignoring (duty) 2 * max without (instance, node, pod) (kubetide_backup_interval_seconds)
    for: 1h
    labels: {severity: critical}
    annotations:
      summary: "The cluster has missed a backup. On a control plane, run: kubetide maintain"
  - alert: KubetideCertificateExpiring
    expr: kubetide_certificate_expiration_timestamp_seconds - time() < 14 * 86400
    for: 1h
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.certificate }} on {{ $labels.instance }} expires within two weeks. Run there: kubetide doctor"
  - alert: KubetideAuthorityExpiring
    expr: kubetide_certificate_expiration_timestamp_seconds{certificate=~"ca|etcd/ca|front-proxy-ca"} - time() < 180 * 86400
    labels: {severity: warning}
    annotations:
      summary: "The CA {{ $labels.certificate }} expires within half a year, and no timer replaces it: kubetide rotate ca."
  - alert: KubetideEtcdNearQuota
    expr: kubetide_etcd_size_bytes > 0.8 * kubetide_etcd_quota_bytes
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "etcd on {{ $labels.instance }} is near its quota. Run: kubetide doctor"
  - alert: KubetideEtcdAlarm
    expr: kubetide_etcd_alarms > 0
    labels: {severity: critical}
    annotations:
      summary: "etcd rejects writes. On a control plane, run: kubetide doctor --fix"
