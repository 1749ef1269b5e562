# What the flow computes. `smpdc card validate` checks it.
meta: {name: NAME, version: "0.1.0", owner: unassigned}
description: Say what it does. This and `notes` are no part of the fingerprint.
anchor:
  model_id: NAME
  artifacts: [model.onnx] # {uri: model.onnx, sha256: …} also pins the content
  dataset_ref: baseline.jsonl # what `smpdc card replay` runs on
  preproc_ref: null
  postproc_ref: null
graph:
  inputs: [{name: input, dtype: fp32, shape: [-1, 4]}]
  outputs: [{name: output, dtype: fp32, shape: [-1, 2]}]
  opset: [matmul, softmax]
  constraints: []
  determinism: {exempt: [], fallback: null}
features:
  mapping: [{field: input, expr: body}]
  window: {size: 1m, stride: 1s}
  alignment: {alpha: 0, beta: 1}
precision: {dtype_policy: fp32, quant_scheme: none, calibration_ref: null}
uncertainty: {method: none, outputs: [mean], coverage: 0.95}
observability: {metrics: [TS.latency, TS.thrpt, TS.error], buckets: kll, window: 5m}
slo_ref:
  id: SLO.v1
  targets: {p99: 100ms, avail: 0.999, cost_u: $0.001}
env_req: {compiler: none, driver: none, runtime_libs: [], device_class: CLASS}
security: {allowlist_ops: [matmul, softmax], denied_ops: [random_like]}
opts: {batch_mode: dynamic, parallelism: 1, warmup: 0}
