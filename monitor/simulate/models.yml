# The simulator's models. Their labels take seconds, so the periods are far shorter than real models need.
models:
  fraud:
    task: binary
    features: {amount: numeric, account_days: numeric, device: categorical}
    segments: [country]
    bucket: 5s
    windows: [30s, 1m, 2m]
    baseline: 2m
    checks: {resolve_after: 30s}
    labels: {wait: 5m, grace: 1m}
  delivery:
    task: regression
    features: {distance_km: numeric}
    segments: [city]
    bucket: 5s
    windows: [30s, 1m, 2m]
    baseline: 2m
    checks: {resolve_after: 30s}
    labels: {wait: 5m, grace: 1m}
