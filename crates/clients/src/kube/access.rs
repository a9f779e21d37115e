//! Finds a cluster and credentials as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use planner::text;
use secrecy::ExposeSecret;
use url::Url;

use super::kubeconfig;
use crate::files;
use crate::pki::tls::Trust;
use crate::pki::{Certificate, Identity};

const IN_POD: &str = "KUBERNETES_SERVICE_HOST";

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Kubernetes access")]
pub struct KubeconfigFlags {
    /// Kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Context in the kubeconfig [default: its current context]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl KubeconfigFlags {
    /// Whether no flag, variable, default file or pod says which cluster is meant.
    pub fn name_no_cluster(&self) -> bool {
        self.kubeconfig.is_none()
            && variable("KUBECONFIG").is_none()
            && variable(IN_POD).is_none()
            && default_kubeconfig().is_none_or(|path| path.symlink_metadata().is_err())
    }
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn default_kubeconfig() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".kube/config"))
}

/// All that is needed to talk to one API server. It has no `Debug`, since it may hold a token.
#[derive(Clone)]
pub struct Access {
    pub server: Url,
    pub trust: Trust,
    /// The kubeconfig's `tls-server-name`.
    pub server_name: Option<String>,
    pub identity: Option<Identity>,
    /// The credentials other than a client certificate, and whom to impersonate.
    pub user: AuthInfo,
    /// The context's namespace.
    pub namespace: String,
    pub proxy: Option<Url>,
    /// Ignore `HTTPS_PROXY`, which is seldom meant for a node's neighbours or for this machine.
    pub direct: bool,
}

impl Access {
    fn anonymous(server: Url, trust: Trust) -> Self {
        Self {
            server,
            trust,
            server_name: None,
            identity: None,
            user: AuthInfo::default(),
            namespace: "default".into(),
            proxy: None,
            direct: false,
        }
    }

    pub fn with_certificate(server: Url, roots: Vec<Certificate>, identity: Identity) -> Self {
        Self { identity: Some(identity), ..Self::anonymous(server, Trust::Roots(roots)) }
    }

    /// The same server, with this token as the only credential.
    #[must_use]
    pub fn with_token(self, token: &str) -> Self {
        Self { identity: None, user: AuthInfo { token: Some(token.into()), ..AuthInfo::default() }, ..self }
    }

    pub fn find(flags: &KubeconfigFlags) -> Result<Self> {
        let context = flags.context.as_deref();
        let candidates: Vec<PathBuf> = match (&flags.kubeconfig, variable("KUBECONFIG")) {
            (Some(path), _) => return Self::from_files(std::slice::from_ref(path), context),
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => default_kubeconfig().into_iter().collect(),
        };
        let present: Vec<_> = candidates.iter().filter(|path| path.exists()).cloned().collect();
        let config = kubeconfig::merge(&present)?;
        if config.clusters.is_empty() && context.is_none() && variable(IN_POD).is_some() {
            return Self::in_pod().context("cannot use this pod's service account");
        }
        if present.is_empty() {
            bail!("found no kubeconfig (looked for {}); name one with --kubeconfig", shown(&candidates));
        }
        Self::select(config, context).with_context(|| unusable(&present))
    }

    pub fn from_files(paths: &[PathBuf], context: Option<&str>) -> Result<Self> {
        Self::select(kubeconfig::merge(paths)?, context).with_context(|| unusable(paths))
    }

    /// For a kubeconfig that is no file, such as one in a Secret.
    pub fn from_yaml(kubeconfig: &[u8]) -> Result<Self> {
        Self::select(kubeconfig::parse(kubeconfig, Path::new("."))?, None)
    }

    /// Not `kube::Config::try_from`, which fails on values of `NO_PROXY` that kubectl takes.
    fn select(config: Kubeconfig, context: Option<&str>) -> Result<Self> {
        let name = context.or(config.current_context.as_deref());
        let name = name.context("it has no current context; give --context")?;
        let context = named("context", name, config.contexts.into_iter().map(|it| (it.name, it.context)))?;
        let clusters = config.clusters.into_iter().map(|it| (it.name, it.cluster));
        let cluster = named("cluster", &context.cluster, clusters)?;

        let server = cluster.server.as_deref().context("its cluster has no server")?;
        let server = if server.contains("://") { server.into() } else { format!("https://{server}") };
        let server: Url = server.parse().context("its server is not a URL")?;
        let proxy = cluster.proxy_url.as_deref().map(str::parse).transpose();
        let mut access = Self {
            server_name: cluster.tls_server_name.clone(),
            namespace: context.namespace.unwrap_or("default".into()),
            proxy: proxy.context("its proxy-url is not a URL")?,
            ..Self::anonymous(server, Trust::Anyone)
        };
        let users = config.auth_infos.into_iter().map(|it| (it.name, it.auth_info));
        let user = context.user.map_or(Ok(AuthInfo::default()), |name| named("user", &name, users));
        if access.server.scheme() == "http" {
            // kubectl sends no credentials without TLS.
            access.user = impersonation_of(user.unwrap_or_default());
            return Ok(access);
        }
        (access.trust, access.user) = (trust_of(&cluster)?, user?);
        access.identity = identity_of(&access.user)?;
        if let Some(plugin) = access.user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
            plugin.cluster = Some((&cluster).try_into()?);
        }
        Ok(access)
    }

    fn in_pod() -> Result<Self> {
        let config = kube::Config::incluster()?;
        let roots = config.root_cert.iter().flatten().map(|der| Certificate::from_der(der));
        let trust = Trust::Roots(roots.collect::<Result<_>>()?);
        Ok(Self {
            user: config.auth_info,
            namespace: config.default_namespace.trim().into(),
            direct: true,
            ..Self::anonymous(config.cluster_url.to_string().parse()?, trust)
        })
    }
}

fn shown(paths: &[PathBuf]) -> String {
    text::list(paths.iter().map(|path| path.display()))
}

fn unusable(paths: &[PathBuf]) -> String {
    format!("cannot use the kubeconfig {}", shown(paths))
}

fn named<T: Default>(
    kind: &str,
    name: &str,
    mut entries: impl Iterator<Item = (String, Option<T>)>,
) -> Result<T> {
    let found = entries.find(|(own, _)| own == name);
    Ok(found.with_context(|| format!("it has no {kind} named {name:?}"))?.1.unwrap_or_default())
}

fn impersonation_of(user: AuthInfo) -> AuthInfo {
    let AuthInfo { impersonate, impersonate_uid, impersonate_groups, impersonate_user_extra, .. } = user;
    AuthInfo {
        impersonate,
        impersonate_uid,
        impersonate_groups,
        impersonate_user_extra,
        ..AuthInfo::default()
    }
}

fn trust_of(cluster: &Cluster) -> Result<Trust> {
    if cluster.insecure_skip_tls_verify == Some(true) {
        return Ok(Trust::Anyone);
    }
    let (data, file) = (cluster.certificate_authority_data.as_deref(), &cluster.certificate_authority);
    Ok(Trust::Roots(match pem_of("certificate-authority", data, file)? {
        Some(pem) => Certificate::bundle_from_pem(&pem).context("its certificate-authority is unusable")?,
        None => Certificate::of_the_system().context("it names no CA")?,
    }))
}

fn identity_of(user: &AuthInfo) -> Result<Option<Identity>> {
    let certificate =
        pem_of("client-certificate", user.client_certificate_data.as_deref(), &user.client_certificate)?;
    let Some(certificate) = certificate else { return Ok(None) };
    let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = pem_of("client-key", key_data, &user.client_key)?;
    let key = key.context("its user has a client-certificate, and no client-key")?;
    Identity::from_pem(&certificate, &key).map(Some).context("its client certificate is unusable")
}

/// The bytes of `FIELD-data`, or of the file that `FIELD` names.
fn pem_of(field: &str, data: Option<&str>, file: &Option<String>) -> Result<Option<Vec<u8>>> {
    let decode =
        |data| BASE64_STANDARD.decode(data).ok().with_context(|| format!("its {field}-data is not base64"));
    data.map(decode).or_else(|| file.as_ref().map(|path| files::read(path.as_ref()))).transpose()
}
