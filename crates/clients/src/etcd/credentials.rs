//! The client certificate for etcd, and the CAs that verify its members.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use rustls::ClientConfig;

use super::{CredentialFlags, Endpoint};
use crate::files;
use crate::pki::tls::{self, Trust};
use crate::pki::{Authority, Certificate, Identity};

const TEMPORARY_LIFETIME: Duration = Duration::from_secs(3600);
/// With etcd's own authentication on, the common name is the user, and membership calls need root.
const TEMPORARY_COMMON_NAME: &str = "root";

/// The same files, for a process that starts in another directory.
pub fn absolute(flags: &CredentialFlags) -> CredentialFlags {
    let absolute = |path: &Option<PathBuf>| path.as_ref().and_then(|path| std::path::absolute(path).ok());
    CredentialFlags {
        cacert: absolute(&flags.cacert),
        cert: absolute(&flags.cert),
        key: absolute(&flags.key),
    }
}

#[derive(Clone)]
pub struct Credentials(Arc<Source>);

enum Source {
    Plain,
    Fixed(Arc<ClientConfig>),
    Temporary(Box<Temporary>),
}

struct Temporary {
    authority: Authority,
    trust: Trust,
    directory: Option<PathBuf>,
    current: Mutex<Option<(SystemTime, Arc<ClientConfig>)>>,
}

impl Credentials {
    /// For etcd without TLS.
    pub fn plain() -> Self {
        Self(Arc::new(Source::Plain))
    }

    pub fn fixed(trust: &Trust, identity: Option<&Identity>) -> Result<Self> {
        Ok(Self(Arc::new(Source::Fixed(for_grpc(trust, identity)?))))
    }

    pub fn from_files(flags: &CredentialFlags) -> Result<Self> {
        let identity =
            flags.cert.as_ref().zip(flags.key.as_ref()).map(|(cert, key)| Identity::load(cert, key));
        match (&flags.cacert, identity.transpose()?) {
            (Some(ca), identity) => {
                Self::fixed(&Trust::Roots(Certificate::load_bundle(ca)?), identity.as_ref())
            }
            (None, None) => Ok(Self::plain()),
            (None, Some(_)) => bail!("a client certificate for etcd is given, but no CA; add --etcd-cacert"),
        }
    }

    /// Signs a short-lived certificate, and a new one when a connection needs it. With a `directory`,
    /// the current one is kept there too, for an operator's etcdctl.
    pub fn temporary(
        authority: Authority,
        roots: Vec<Certificate>,
        directory: Option<&Path>,
    ) -> Result<Self> {
        let directory = directory.map(Path::to_owned);
        let temporary =
            Temporary { authority, trust: Trust::Roots(roots), directory, current: Mutex::default() };
        temporary.config()?;
        Ok(Self(Arc::new(Source::Temporary(temporary.into()))))
    }

    /// Deletes what [`Self::temporary`] kept in `directory`.
    pub fn delete_temporary(directory: &Path) -> Result<()> {
        files::remove_if_present(&directory.join("client.key"))?;
        files::remove_if_present(&directory.join("client.crt"))
    }

    /// For a request that is no gRPC call.
    pub(super) fn for_http(&self, endpoint: &Endpoint) -> Result<ClientConfig> {
        match endpoint.tls {
            true => self.tls().map(Arc::unwrap_or_clone),
            false => tls::client_config(&Trust::Anyone, None),
        }
    }

    pub(super) fn tls(&self) -> Result<Arc<ClientConfig>> {
        match &*self.0 {
            Source::Plain => bail!("it needs TLS, and no CA is known; give --etcd-cacert, or write http://"),
            Source::Fixed(config) => Ok(config.clone()),
            Source::Temporary(temporary) => temporary.config(),
        }
    }
}

impl Temporary {
    fn config(&self) -> Result<Arc<ClientConfig>> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((signed, config)) = &*current
            && signed.elapsed().is_ok_and(|age| age < TEMPORARY_LIFETIME / 2)
        {
            return Ok(config.clone());
        }
        let issued =
            self.authority.issue_client(TEMPORARY_COMMON_NAME, "etcd-handoff", TEMPORARY_LIFETIME)?;
        if let Some(directory) = &self.directory {
            let kept = files::create_private_dir(directory)
                .and_then(|()| files::write_atomically(&directory.join("client.key"), &issued.key_pem, 0o600))
                .and_then(|()| {
                    files::write_atomically(&directory.join("client.crt"), &issued.certificate_pem, 0o600)
                });
            // We use the one in memory, and a full disk must not stop an abort.
            kept.unwrap_or_else(|error| {
                tracing::debug!("no copy of the client certificate is kept: {error:#}")
            });
        }
        let config = for_grpc(&self.trust, Some(&issued.identity()?))?;
        *current = Some((SystemTime::now(), config.clone()));
        Ok(config)
    }
}

fn for_grpc(trust: &Trust, identity: Option<&Identity>) -> Result<Arc<ClientConfig>> {
    let mut config = tls::client_config(trust, identity)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}
