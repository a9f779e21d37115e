//! Certificates and keys: reading them, signing messages and short-lived client certificates, and TLS.

mod authority;
mod certificate;
mod encoding;
mod key;
pub mod tls;

pub use authority::{Authority, Identity, Issued};
pub use certificate::Certificate;
pub use key::{PrivateKey, PublicKey};
