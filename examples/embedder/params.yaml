meta: {name: embedder-cpu, version: "1.0.0", parent_fingerprint: null}
opts: {batch_size: 4, device: cpu, num_threads: 1, rng: {seed: 1, family: philox}, timeout_ms: 2s}
io: {max_bytes_in: 2MB, max_bytes_out: 1MB, compress: none, serialize: json}
precision: {dtype_policy: fp32, quant_scheme: none, int8_calib: null, fp16_safety: null}
time: {window: T+0, stride: 1s, watermark: 2s, clock_align: {alpha: 0, beta: 1}}
constraints:
  - {key: batch_size, unit: count, min: 1, max: 256}
  - {key: preproc.max_tokens, min: 8, max: 256}
overrides: {preproc: {max_tokens: 256}}
gates: {min_requests: 40}
