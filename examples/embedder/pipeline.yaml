meta: {name: embedder, version: "1.0.0", owner: search}
description: Turns sentences into unit vectors, with all-MiniLM-L6-v2 on ONNX Runtime.
anchor:
  model_id: Xenova/all-MiniLM-L6-v2
  artifacts:
    - {uri: model.onnx, sha256: 759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e}
    - {uri: tokenizer.json, sha256: da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0}
  dataset_ref: baseline.jsonl
  preproc_ref: tokenizer.json
  postproc_ref: mean-pool
graph:
  inputs:
    - {name: input_ids, dtype: int64, shape: &tokens [batch, tokens]}
    - {name: attention_mask, dtype: int64, shape: *tokens}
    - {name: token_type_ids, dtype: int64, shape: *tokens}
  outputs: [{name: last_hidden_state, dtype: fp32, shape: [batch, tokens, 384]}]
  opset: &operators
    [Add, Cast, Concat, Constant, Div, Erf, Gather, MatMul, Mul, Pow, ReduceMean, Reshape, Shape, Slice,
     Softmax, Sqrt, Sub, Transpose, Unsqueeze]
  constraints: []
  determinism: {exempt: [], fallback: null}
features:
  mapping: [{field: text, expr: body}]
  window: {size: 1m, stride: 1s}
  alignment: {alpha: 0, beta: 1}
precision: {dtype_policy: fp32, quant_scheme: none, calibration_ref: null}
uncertainty: {method: none, outputs: [mean], coverage: 0.95}
observability: {metrics: [TS.latency, TS.error], buckets: kll, window: 5m}
slo_ref:
  id: SLO.Embed.v1
  targets: {p99: 1s, avail: 0.99, cost_u: $0.0001}
env_req: {compiler: none, driver: none, runtime_libs: [onnxruntime-1, tokenizers-1], device_class: cpu}
security: {allowlist_ops: *operators, denied_ops: [random_like]}
opts: {batch_mode: dynamic, parallelism: 1, warmup: 2}
