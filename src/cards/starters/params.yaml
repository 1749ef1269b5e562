# How the flow runs. `smpdc card compose` shows the settings that it receives.
meta: {name: NAME, version: "0.1.0", parent_fingerprint: null}
opts:
  batch_size: 16
  device: DEVICE
  num_threads: 1 # the flow gets as many cores
  rng: {seed: 1, family: philox}
  timeout_ms: 200
io: {max_bytes_in: 2MB, max_bytes_out: 1MB, compress: none, serialize: json}
precision: {dtype_policy: fp32, quant_scheme: none, int8_calib: null, fp16_safety: null}
time:
  window: T+0
  stride: 1s
  watermark: 2s
  clock_align: {alpha: 0, beta: 1}
constraints:
  - {key: batch_size, unit: count, min: 1, max: 256}
  - {key: timeout_ms, unit: ms, min: 100, max: 1000}
overrides: {preproc: {}, postproc: {}}
