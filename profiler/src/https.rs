//! How prof speaks HTTP, with and without TLS.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A client that trusts only servers whose certificates go back to `roots`.
pub fn client(roots: RootCerts) -> ConfigBuilder<AgentScope> {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build"
    )]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().unversioned_rustls_crypto_provider(crypto).root_certs(roots).build())
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .http_status_as_error(false)
        .user_agent(concat!("prof/", env!("CARGO_PKG_VERSION")))
}
