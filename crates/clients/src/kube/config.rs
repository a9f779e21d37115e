//! Finds a cluster and credentials as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::Engine;
use serde_json::Value;
use url::Url;

use super::exec_plugin::ExecPlugin;
use super::items;
use crate::pki::tls::Trust;
use crate::pki::{Certificate, Identity};
use crate::{files, text, yaml};

const SERVICE_ACCOUNT_DIRECTORY: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const SYSTEM_ROOTS: &[&str] =
    &["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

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
    pub fn lead_nowhere(&self) -> bool {
        let is_set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        self.kubeconfig.is_none()
            && !is_set("KUBECONFIG")
            && !is_set("KUBERNETES_SERVICE_HOST")
            && default_kubeconfig().is_none_or(|path| path.symlink_metadata().is_err())
    }
}

fn default_kubeconfig() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".kube/config"))
}

/// All that is needed to talk to one API server. It has no `Debug`, since it may hold a token.
#[derive(Clone)]
pub struct Access {
    pub server: Url,
    pub trust: Trust,
    pub user: User,
    /// The context's namespace.
    pub namespace: String,
    pub proxy: Option<Url>,
    /// Ignore `HTTPS_PROXY`, which is seldom meant for a node's neighbours or for this machine.
    pub direct: bool,
}

#[derive(Clone, Default)]
pub struct User {
    pub identity: Option<Identity>,
    pub token: Option<String>,
    /// Read again now and then, since the token in it rotates.
    pub token_file: Option<PathBuf>,
    pub(super) plugin: Option<ExecPlugin>,
}

impl Access {
    pub fn with_certificate(server: Url, roots: Vec<Certificate>, identity: Identity) -> Self {
        let user = User { identity: Some(identity), ..User::default() };
        Self {
            server,
            trust: Trust::Roots(roots),
            user,
            namespace: "default".into(),
            proxy: None,
            direct: false,
        }
    }

    pub fn find(flags: &KubeconfigFlags) -> Result<Self> {
        let candidates: Vec<PathBuf> = match (&flags.kubeconfig, std::env::var_os("KUBECONFIG")) {
            (Some(path), _) => return Self::from_files(std::slice::from_ref(path), flags.context.as_deref()),
            (None, Some(list)) if !list.is_empty() => std::env::split_paths(&list).collect(),
            (None, _) => default_kubeconfig().into_iter().collect(),
        };
        let present: Vec<_> = candidates.iter().filter(|path| path.exists()).cloned().collect();
        match std::env::var("KUBERNETES_SERVICE_HOST") {
            _ if !present.is_empty() => Self::from_files(&present, flags.context.as_deref()),
            Ok(host) if flags.context.is_none() => Self::in_pod(&host),
            _ => bail!(
                "found no kubeconfig (looked for {}); name one with --kubeconfig",
                text::list(candidates.iter().map(|path| path.display()))
            ),
        }
    }

    /// Merges the files: for each name, and for the current context, the first one wins.
    pub fn from_files(paths: &[PathBuf], context: Option<&str>) -> Result<Self> {
        let mut configs = Vec::new();
        for path in paths {
            let documents = yaml::load(path)?.into_iter().take(1);
            configs.extend(documents.map(|document| (files::parent(path), document.value)));
        }
        Self::select(&configs, context).with_context(|| {
            format!("cannot use the kubeconfig {}", text::list(paths.iter().map(|path| path.display())))
        })
    }

    /// For a kubeconfig that is no file, such as one in a Secret.
    pub fn from_yaml(kubeconfig: &[u8]) -> Result<Self> {
        Self::select(&[(Path::new("."), yaml::parse_mapping(kubeconfig)?.value)], None)
    }

    fn select(configs: &[(&Path, Value)], context: Option<&str>) -> Result<Self> {
        let find = |kind: &str, name: &str| {
            let found = configs.iter().find_map(|(directory, config)| {
                let entry = items(&config[format!("{kind}s")]).iter().find(|entry| entry["name"] == name)?;
                Some(Section { directory, value: &entry[kind] })
            });
            found.with_context(|| format!("it has no {kind} named {name:?}"))
        };
        let current = configs
            .iter()
            .find_map(|(_, config)| config["current-context"].as_str().filter(|s| !s.is_empty()));
        let context =
            find("context", context.or(current).context("it has no current context; give --context")?)?;
        let cluster = find("cluster", context.text("cluster").unwrap_or_default())?;
        let user = context.text("user").map(|name| find("user", name)?.user(&cluster)).transpose()?;

        let server = cluster.text("server").context("its cluster has no server")?;
        let server = if server.contains("://") { server.into() } else { format!("https://{server}") };
        let server: Url = server.parse().context("its server is not a URL")?;
        Ok(Self {
            direct: matches!(server.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")),
            server,
            trust: cluster.trust()?,
            user: user.unwrap_or_default(),
            namespace: context.text("namespace").unwrap_or("default").into(),
            proxy: cluster
                .text("proxy-url")
                .map(str::parse)
                .transpose()
                .context("its proxy-url is not a URL")?,
        })
    }

    fn in_pod(host: &str) -> Result<Self> {
        let directory = Path::new(SERVICE_ACCOUNT_DIRECTORY);
        let port = std::env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".into());
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        Ok(Self {
            server: format!("https://{host}:{port}")
                .parse()
                .context("KUBERNETES_SERVICE_HOST is not a host")?,
            trust: Trust::Roots(Certificate::load_bundle(&directory.join("ca.crt"))?),
            user: User { token_file: Some(directory.join("token")), ..User::default() },
            namespace: String::from_utf8_lossy(&files::read(&directory.join("namespace"))?).trim().into(),
            proxy: None,
            direct: true,
        })
    }
}

/// A cluster, user or context, with the directory against which its paths are resolved.
struct Section<'a> {
    directory: &'a Path,
    value: &'a Value,
}

impl Section<'_> {
    fn text(&self, field: &str) -> Option<&str> {
        self.value[field].as_str().filter(|text| !text.is_empty())
    }

    /// The bytes of `FIELD-data`, or of the file that `FIELD` names.
    fn bytes(&self, field: &str) -> Result<Option<Vec<u8>>> {
        if let Some(data) = self.text(&format!("{field}-data")) {
            let decoded = base64::prelude::BASE64_STANDARD.decode(data.replace(char::is_whitespace, ""));
            return decoded.ok().map(Some).with_context(|| format!("its {field}-data is not base64"));
        }
        self.text(field).map(|path| files::read(&self.directory.join(path))).transpose()
    }

    fn trust(&self) -> Result<Trust> {
        let plain = self.text("server").is_some_and(|server| server.starts_with("http://"));
        if plain || self.value["insecure-skip-tls-verify"] == true {
            return Ok(Trust::Anyone);
        }
        let roots = match self.bytes("certificate-authority")? {
            Some(pem) => {
                Certificate::bundle_from_pem(&pem).context("its certificate-authority is unusable")?
            }
            None => {
                let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
                let system = named
                    .into_iter()
                    .chain(SYSTEM_ROOTS.iter().map(PathBuf::from))
                    .find(|path| path.exists());
                Certificate::load_bundle(
                    &system.context("it names no CA, and this system has no CA bundle")?,
                )?
            }
        };
        Ok(match self.text("tls-server-name") {
            Some(name) => Trust::RootsForName(roots, name.into()),
            None => Trust::Roots(roots),
        })
    }

    fn user(&self, cluster: &Section) -> Result<User> {
        if let Some(field) =
            ["auth-provider", "username", "as"].into_iter().find(|field| !self.value[field].is_null())
        {
            bail!(
                "its user has {field:?}, which is not supported; use a token, a client certificate or an exec plugin"
            );
        }
        let identity = match (self.bytes("client-certificate")?, self.bytes("client-key")?) {
            (Some(certificate), Some(key)) => {
                Some(Identity::from_pem(&certificate, &key).context("its client certificate is unusable")?)
            }
            (None, None) => None,
            _ => bail!("its user has only one of client-certificate and client-key"),
        };
        let plugin = match &self.value["exec"] {
            Value::Null => None,
            exec => Some(ExecPlugin::new(
                exec,
                self.directory,
                cluster.value,
                cluster.bytes("certificate-authority")?,
            )?),
        };
        let token_file = self.text("tokenFile").map(|path| self.directory.join(path));
        Ok(User { identity, token: self.text("token").map(Into::into), token_file, plugin })
    }
}
