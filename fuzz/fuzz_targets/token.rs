//! Exactly the well-formed tokens and keys are accepted, they read back, and no refusal quotes one.
#![no_main]

use kubetide_core::kube::token::{BootstrapToken, CertificateKey, TokenId};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let shape = text.replace(|c: char| c.is_ascii_lowercase() || c.is_ascii_digit(), "x");
    assert_eq!(text.parse::<TokenId>().is_ok(), shape == "xxxxxx");

    let token = text.parse::<BootstrapToken>();
    assert_eq!(token.is_ok(), shape == "xxxxxx.xxxxxxxxxxxxxxxx");
    match token {
        Ok(token) => assert_eq!(token.expose(), text),
        refusal => assert_eq!(refusal, "".parse()),
    }

    let key = text.parse::<CertificateKey>();
    assert_eq!(key.is_ok(), text.len() == 64 && text.bytes().all(|it| it.is_ascii_hexdigit()));
    match key {
        Ok(key) => assert_eq!(key.expose(), text.to_lowercase()),
        refusal => assert_eq!(refusal, "".parse()),
    }
});
