//! The log reader, from bytes to the finished report.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ingero_analyze::exercise(bytes));
