#![no_main]

libfuzzer_sys::fuzz_target!(|document: &str| idemproxy::internals::check_graphql(document));
