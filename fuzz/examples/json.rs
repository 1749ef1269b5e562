#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| (smpdc_fuzz::JSON.run)(input));
