//! Reading the certificate that a server presents, valid or not.

use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kubetide_core::facts::Certificate;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme};

use super::read::{describe, parse};

/// It trusts nothing and sends nothing: the handshake is aborted once the certificate arrives.
pub async fn served_certificate(server: SocketAddr, limit: Duration) -> Option<Certificate> {
    let handshake = move || {
        let reader = Arc::new(Reader::default());
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .ok()?
            .dangerous()
            .with_custom_certificate_verifier(reader.clone())
            .with_no_client_auth();
        let mut connection = ClientConnection::new(Arc::new(config), server.ip().into()).ok()?;
        let mut stream = TcpStream::connect_timeout(&server, limit).ok()?;
        stream.set_read_timeout(Some(limit)).ok()?;
        connection.complete_io(&mut stream).err()?;
        describe(&parse(reader.0.get()?).ok()?)
    };
    tokio::time::timeout(limit, tokio::task::spawn_blocking(handshake)).await.ok()?.ok()?
}

#[derive(Debug, Default)]
struct Reader(OnceLock<Vec<u8>>);

impl ServerCertVerifier for Reader {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.get_or_init(|| certificate.to_vec());
        Err(Error::HandshakeNotComplete)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::HandshakeNotComplete)
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::HandshakeNotComplete)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}
