//! A duration reads back from what is written for it, and two in a row add up.
#![no_main]

use kubetide_core::codec::duration::{format, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(duration) = parse(text) else { return };
    let written = format(duration);
    assert_eq!(parse(&written), Ok(duration));

    let twice = duration * 2;
    let fits = i64::try_from(twice.as_nanos()).is_ok();
    assert_eq!(parse(&written.repeat(2)).ok(), fits.then_some(twice));
});
