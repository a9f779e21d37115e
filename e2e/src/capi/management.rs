//! A management cluster: an API server with Cluster API's schemas and, if asked, its managers and webhooks.

use std::io::Write;
use std::net::Ipv4Addr;
use std::ops::Deref;
use std::process::Command;

use super::ApiVersion;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Resource, has_condition, items, name_of};
use clients::{files, yaml};
use serde_json::{Value, json};

use super::release::{self, Provider, Release};
use crate::loopback::{self, ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use crate::machine::Machine;
use crate::network::{GATEWAY, Lab};
use crate::pki::Pair;
use crate::process::{self, Daemon, Ran};
use crate::{product, scratch, wait};

pub struct Management {
    pub version: ApiVersion,
    release: Release,
    managers: Vec<Daemon>,
    server: ApiServer,
    pub(super) home: Home,
}

pub(super) enum Home {
    Processes { _etcd: Box<Etcd> },
    Kind(Machine),
}

impl Management {
    /// Nothing acts on the objects, and nothing converts between API versions.
    pub async fn with_schemas() -> Result<Self> {
        Self::with_schemas_up_to(ApiVersion::V1beta2).await
    }

    /// With v1beta1 it serves nothing newer, as Cluster API did before 1.11.
    pub async fn with_schemas_up_to(version: ApiVersion) -> Result<Self> {
        Self::with_schemas_of(Release::NEWEST, version, loopback::fresh_address()).await
    }

    /// At the test's own address in `_lab`, where its machines reach it.
    pub async fn with_schemas_in(_lab: &Lab) -> Result<Self> {
        Self::with_schemas_of(Release::NEWEST, ApiVersion::V1beta2, GATEWAY).await
    }

    async fn with_schemas_of(release: Release, version: ApiVersion, address: Ipv4Addr) -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        // As on OpenShift, which asks most of a Role.
        let flags = vec!["--enable-admission-plugins=OwnerReferencesPermissionEnforcement".into()];
        let server =
            ApiServer::start(&etcd, ApiServerSpec { flags, address, ..ApiServerSpec::default() }).await?;
        Self::around(server, Home::Processes { _etcd: etcd.into() }, (release, version)).await
    }

    pub(super) async fn around(
        server: ApiServer,
        home: Home,
        (release, version): (Release, ApiVersion),
    ) -> Result<Self> {
        let management = Self { version, release, managers: Vec::new(), server, home };
        for provider in Provider::ALL {
            for definition in management.definitions(provider)? {
                management.client.create(&definitions_address(), &definition).await?;
            }
        }
        wait::until("the schemas to be served", async || {
            let all = management.client.list(&definitions_address(), &[]).await?;
            ensure!(all.iter().all(|definition| has_condition(definition, "Established")));
            Ok(())
        })
        .await?;
        Ok(management)
    }

    /// With the core, kubeadm bootstrap and KubeadmControlPlane managers. They listen on every
    /// address, hence the lab.
    pub async fn with_controllers(lab: &Lab) -> Result<Self> {
        Self::with_controllers_of(Release::NEWEST, lab).await
    }

    pub async fn with_controllers_of(release: Release, _lab: &Lab) -> Result<Self> {
        Self::with_schemas_of(release, release.api_version(), loopback::fresh_address())
            .await?
            .start_controllers()
            .await
    }

    pub(super) async fn start_controllers(mut self) -> Result<Self> {
        for provider in [Provider::Core, Provider::Bootstrap, Provider::ControlPlane] {
            self.start_manager(provider, process::command(self.release.manager(provider)?)).await?;
        }
        Ok(self)
    }

    pub(super) async fn start_manager(&mut self, provider: Provider, mut command: Command) -> Result<()> {
        let port = 9443 + provider as u16;
        let certificates = self.directory().join(provider.name());
        let authority = Pair::authority("webhooks")?;
        authority.issue("webhook", None, &[&GATEWAY.to_string()])?.save(&certificates, "tls")?;
        let ca = BASE64_STANDARD.encode(&authority.certificate);
        let client_config =
            |path: &str| json!({"url": format!("https://{GATEWAY}:{port}{path}"), "caBundle": ca});

        command.arg("--kubeconfig").arg(&self.kubeconfig).arg("--webhook-cert-dir").arg(certificates);
        command.arg(format!("--webhook-port={port}")).args(["--health-addr=0", "--diagnostics-address=0"]);
        command.arg("--feature-gates=ClusterTopology=true,KubeadmBootstrapFormatIgnition=true");
        let mut manager =
            Daemon::start(command, &scratch::logs()?.join(format!("capi-{}.log", provider.name())))?;
        let listens = async || Ok(tokio::net::TcpStream::connect(("127.0.0.1", port)).await?);
        manager.until("its webhooks listen", listens).await?;
        self.managers.push(manager);

        for definition in
            self.definitions(provider)?.iter().filter(|it| it["spec"]["versions"][1].is_object())
        {
            let webhook =
                json!({"conversionReviewVersions": ["v1"], "clientConfig": client_config("/convert")});
            let patch = json!({"spec": {"conversion": {"strategy": "Webhook", "webhook": webhook}}});
            self.client.patch(&definitions_address().named(name_of(definition)), &patch).await?;
        }
        for document in yaml::load(&self.release.config(provider)?.join("webhook/manifests.yaml"))? {
            let plural = format!("{}s", document.kind().to_lowercase());
            let mut configuration = document.value;
            configuration["metadata"]["name"] = json!(provider.name());
            for webhook in configuration["webhooks"].as_array_mut().into_iter().flatten() {
                let path =
                    webhook["clientConfig"]["service"]["path"].as_str().context("a webhook has no path")?;
                webhook["clientConfig"] = client_config(path);
                webhook["timeoutSeconds"] = json!(30);
            }
            self.client
                .create(&Resource::new("admissionregistration.k8s.io/v1", &plural), &configuration)
                .await?;
        }
        Ok(())
    }

    fn definitions(&self, provider: Provider) -> Result<Vec<Value>> {
        let mut definitions = Vec::new();
        for path in files::entries(&self.release.config(provider)?.join("crd/bases"))? {
            let mut definition: Value = serde_yaml::from_slice(&std::fs::read(path)?)?;
            // Upstream's kustomization adds these. Without them no reference to the kind resolves.
            definition["metadata"]["labels"] =
                json!({"cluster.x-k8s.io/v1beta1": "v1beta1", "cluster.x-k8s.io/v1beta2": "v1beta2"});
            if self.version == ApiVersion::V1beta1 {
                let versions = items(&definition["spec"]["versions"]);
                let Some(mut old) = versions.iter().find(|it| it["name"] == "v1beta1").cloned() else {
                    continue;
                };
                old["storage"] = json!(true);
                definition["spec"]["versions"] = json!([old]);
            }
            definitions.push(definition);
        }
        Ok(definitions)
    }

    /// `clusterctl generate cluster NAME --from TEMPLATE`, for a template in this repository.
    pub async fn generate_cluster(
        &self,
        name: &str,
        template: &str,
        variables: &[(&str, &str)],
    ) -> Result<String> {
        let mut command = process::command(release::clusterctl()?);
        command
            .env("HOME", self.directory())
            .env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true")
            .envs(variables.to_vec());
        command.args(["generate", "cluster", name, "--target-namespace=default", "--from"]);
        command.arg(scratch::repository().join(template));
        command.args(["--worker-machine-count=1"]);
        Ok(process::run(command).await?.ok()?.stdout)
    }

    pub fn open_gate_command(&self, arguments: &[&str]) -> Result<Command> {
        self.command(&[&["open-gate"], arguments].concat())
    }

    /// The product, as an administrator of this cluster.
    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = product::command(arguments)?;
        command.env("KUBECONFIG", &self.kubeconfig);
        Ok(command)
    }

    /// Runs that with `--output json`, and notes it in `remote.log`.
    pub async fn handoff(&self, arguments: &[&str]) -> Result<Ran> {
        self.handoff_in_words(&[arguments, &["--output=json"]].concat()).await
    }

    pub async fn handoff_in_words(&self, arguments: &[&str]) -> Result<Ran> {
        let ran = process::run(self.command(arguments)?).await?;
        let mut log =
            std::fs::File::options().create(true).append(true).open(scratch::logs()?.join("remote.log"))?;
        writeln!(log, "{} {ran}", time::OffsetDateTime::now_utc().time())?;
        Ok(ran)
    }

    /// The Events on a Cluster, each as `REASON: MESSAGE`, oldest first.
    pub async fn events(&self) -> Result<Vec<String>> {
        let query = [("fieldSelector", "involvedObject.kind=Cluster,source=etcd-handoff")];
        let mut events = self.client.list(&Resource::new("v1", "events").within("default"), &query).await?;
        events.sort_by_key(|it| {
            it["metadata"]["resourceVersion"].as_str().and_then(|it| it.parse::<u64>().ok())
        });
        let line = |it: &Value| Some(format!("{}: {}", it["reason"].as_str()?, it["message"].as_str()?));
        Ok(events.iter().filter_map(line).collect())
    }

    /// For a test that stops `open-gate` midway, which the static build cannot do.
    pub fn open_gate_with_crash_points(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = process::command(product::with_crash_points()?);
        command.arg("open-gate").args(arguments).env("KUBECONFIG", &self.kubeconfig);
        Ok(command)
    }

    /// Runs `open-gate` up to a crash point.
    pub async fn kill_open_gate_after(&self, point: &str, arguments: &[&str]) -> Result<Ran> {
        let mut command = self.open_gate_with_crash_points(arguments)?;
        command.env("ETCD_HANDOFF_CRASH_AFTER", point);
        process::run(command).await?.exited(process::KILLED)
    }

    /// Runs `open-gate` with `--output json`.
    pub async fn open_gate(&self, arguments: &[&str]) -> Result<Ran> {
        process::run(self.open_gate_command(&[arguments, &["--output=json"]].concat())?).await
    }

    /// A collection in the `default` namespace, by a name such as `machines` or `devmachines.infrastructure`.
    pub fn resource(&self, name: &str) -> Resource {
        let root = format!("cluster.x-k8s.io/{}", self.version);
        let collection = match name.split_once('.') {
            _ if name == "secrets" => Resource::new("v1", name),
            Some((plural, group)) => Resource::new(&format!("{group}.{root}"), plural),
            None => Resource::new(&root, name),
        };
        collection.within("default")
    }

    /// A merge patch. `name` may end in `/status`.
    pub async fn patch(&self, collection: &str, name: &str, patch: &Value) -> Result<()> {
        let address = name.split('/').fold(self.resource(collection), |address, part| address.named(part));
        self.client.patch(&address, patch).await.map(drop)
    }

    pub async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.client.list(&self.resource(collection), &[]).await
    }

    pub async fn get(&self, collection: &str, name: &str) -> Result<Value> {
        self.client
            .get(&self.resource(collection).named(name))
            .await?
            .with_context(|| format!("no {name} in {collection}"))
    }

    pub async fn secret(&self, name: &str, key: &str) -> Result<String> {
        let secret = self.get("secrets", name).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap_or_default())?)?)
    }

    /// Saves the objects that explain a stuck move beside the logs.
    pub async fn save_objects(&self) -> Result<()> {
        let kinds = "clusters,kubeadmcontrolplanes,machines,machinehealthchecks,kubeadmconfigs,devmachines";
        let objects = self.kubectl(&["get", kinds, "--output=yaml"], "").await?.stdout;
        Ok(std::fs::write(scratch::logs()?.join("capi-objects.yaml"), objects)?)
    }
}

impl Deref for Management {
    type Target = ApiServer;

    fn deref(&self) -> &ApiServer {
        &self.server
    }
}

fn definitions_address() -> Resource {
    Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions")
}
