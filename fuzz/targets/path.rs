#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| idemproxy::internals::check_path(input));
