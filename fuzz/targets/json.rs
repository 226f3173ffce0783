#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| idemproxy::internals::check_json(input));
