use clients::yaml;
use serde_json::json;

use super::*;

fn record() -> Record {
    let mut record =
        serde_json::from_slice::<Record>(include_bytes!("../../../../tests/fixtures/format-1/record.json"))
            .unwrap();
    record.legacy.endpoint = Some("[fd00::1]:6443".into());
    record
}

fn config(version: &str, cluster: &str) -> InitConfig {
    InitConfig::parse(
        format!("apiVersion: kubeadm.k8s.io/{version}\nkind: ClusterConfiguration\n{cluster}").as_bytes(),
    )
    .unwrap()
}

fn edited(mut config: InitConfig, database_bytes: u64) -> InitConfig {
    edit(&mut config, &record(), "/patches", transfer_time(database_bytes));
    InitConfig::parse(yaml::join(&config.documents).as_bytes()).unwrap()
}

#[test]
fn a_bare_config_gains_all_that_a_join_would_have_and_a_second_edit_changes_nothing() {
    let once = edited(config("v1beta4", "apiServer:\n"), 1 << 20);
    assert_eq!(once.cluster()["apiServer"], json!({"certSANs": ["fd00::1"]}));
    assert_eq!(
        (once.node_name(), once.advertise_address()),
        (Some("capi-1".into()), Some(record().new_node.address))
    );
    assert_eq!(once.init()["skipPhases"], json!(["addon", "upload-config/kubelet"]));
    assert_eq!(once.documents[2].value["maxPods"], 77);
    assert_eq!(yaml::join(&edited(once.clone(), 1 << 20).documents), yaml::join(&once.documents));
}

#[test]
fn the_users_own_kubelet_configuration_is_kept() {
    let own =
        "---\n# ours\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: 5\n";
    let text = yaml::join(&edited(config("v1beta4", own), 0).documents);
    assert!(text.contains(own) && !text.contains("maxPods: 77"), "{text}");
}

#[test]
fn a_large_database_gets_longer_waits_that_do_not_reach_later_joins() {
    assert_eq!(
        edited(config("v1beta4", ""), 4 << 30).init()["timeouts"]["controlPlaneComponentHealthCheck"],
        "1260s"
    );
    assert!(patch("a=b", transfer_time(4 << 30)).contains(r#"failureThreshold","value":126"#));
    let generous = config("v1beta3", "apiServer: {timeoutForControlPlane: 1h0m0s}");
    assert_eq!(edited(generous, 4 << 30).cluster()["apiServer"]["timeoutForControlPlane"], "1h0m0s");

    let original = config("v1beta3", "");
    let uploaded = edited(original.clone(), 4 << 30).documents.remove(0);
    assert_eq!(uploaded.value["apiServer"]["timeoutForControlPlane"], "1260s");
    let cleaned = side_effects::clean(&side_effects::unedited(&original, &Value::Null), &uploaded);
    assert_eq!(cleaned.value["apiServer"]["timeoutForControlPlane"], "4m0s");
}

#[test]
fn cleaning_enables_only_the_addons_that_we_disabled_and_makes_etcd_local() {
    let stored =
        yaml::parse_mapping(b"{dns: {disabled: true}, proxy: {disabled: true}, etcd: {external: {}}}")
            .unwrap();
    let without_kube_proxy = json!({"proxy": {"disabled": true}});
    assert_eq!(
        side_effects::clean(&side_effects::unedited(&config("v1beta4", ""), &without_kube_proxy), &stored)
            .value,
        json!({"dns": {}, "proxy": {"disabled": true}, "etcd": {"local": {"dataDir": "/var/lib/etcd"}}})
    );
}

#[test]
fn the_token_that_kubeadm_would_make_up_gets_a_name_and_the_operators_is_kept() {
    let tokens = |given: serde_json::Value| {
        let mut config = config("v1beta4", "");
        config.init_mut()["bootstrapTokens"] = given;
        name_the_token(&mut config, "first");
        name_the_token(&mut config, "second");
        config.init()["bootstrapTokens"].clone()
    };
    assert_eq!(tokens(json!(null)), json!([{"token": "etcdho.first"}]));
    assert_eq!(tokens(json!([{"token": "abcdef.x"}])), json!([{"token": "abcdef.x"}]));
    assert_eq!(
        tokens(json!([{"ttl": "1h"}, {"token": "abcdef.x"}])),
        json!([{"token": "abcdef.x"}, {"ttl": "1h", "token": "etcdho.first"}])
    );
}

#[test]
fn a_node_that_would_wait_for_a_cloud_controller_gets_an_address() {
    let node_ip = |api: &str, version: &str, given: Value| {
        let mut config = config(api, &format!("kubernetesVersion: {version}"));
        config.init_mut()["nodeRegistration"]["kubeletExtraArgs"] = given;
        let twice = edited(edited(config, 0), 0);
        planner::text::list(twice.kubelet_args().iter().filter(|it| it.0 == "node-ip").map(|it| it.1))
    };
    let (listed, mapped) =
        (json!([{"name": "cloud-provider", "value": "external"}]), json!({"cloud-provider": "external"}));
    assert_eq!(node_ip("v1beta4", "v1.34.3", listed), "0.0.0.0");
    assert_eq!(node_ip("v1beta3", "v1.30.1", mapped.clone()), record().new_node.address.to_string());
    assert_eq!(node_ip("v1beta3", "v1.28.9", mapped), "none");
    let own = json!({"cloud-provider": "external", "node-ip": "10.1.1.1"});
    assert_eq!(node_ip("v1beta3", "v1.31.0", own), "10.1.1.1");
    assert_eq!(node_ip("v1beta4", "v1.34.3", json!([])), "none");
}
