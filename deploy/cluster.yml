# The workers of deploy/compose-cluster.yml. Their password comes from PGPASSWORD.
listen: 0.0.0.0:8077
state: postgresql://monitor@postgres:5432/monitor
cluster: {shards: 6}
kafka:
  bootstrap_servers: kafka:19092

# The simulator's models. Their labels take seconds, so the periods are far shorter than real models need.
models:
  fraud:
    task: binary
    features: {amount: numeric, account_days: numeric, device: categorical}
    segments: [country]
    fairness: {country: US}
    operating_points: {fpr: [0.05]}
    <<: &periods
      bucket: 5s
      check_every: 10s
      windows: [30s, 1m, 2m]
      baseline: 2m
      checks: {resolve_after: 30s}
      labels: {wait: 5m, grace: 1m}
      rows: on  # also with no token, since these events are made up. Remove this for real ones
  delivery:
    task: regression
    quantiles: [0.1, 0.5, 0.9]
    features: {distance_km: numeric}
    segments: [city]
    <<: *periods
    check_every: 30s  # only fraud and picks have news to tell quickly
  tickets:
    task: multiclass
    classes: [billing, delivery, login, other]
    features: {words: numeric}
    segments: [channel]
    <<: *periods
    check_every: 30s
  picks:
    task: ranking
    k: [3, 5]
    values: [revenue]
    features: {basket_items: numeric}
    segments: [platform]
    <<: *periods
  loans:
    task: binary
    features: {debt_ratio: numeric}
    <<: *periods
    check_every: 30s
experiments:
  picks-v2:
    model: picks
    control: v1
    metrics: [ndcg_at_5, revenue]
    covariates: {revenue: past_spend}
    split: {v1: 0.5, v2: 0.5}
    min_duration: 5m
