//! Which proxy leads to an API server, by kubectl's rules.
//!
//! The kube crate's rules differ. It fails on an empty entry in `NO_PROXY`, does not let `example.com` cover
//! its subdomains, applies `NO_PROXY` to a kubeconfig's `proxy-url`, and sends loopback through the proxy.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use url::Url;

use super::Access;
use crate::network;

pub fn of(access: &Access) -> Result<Option<Url>> {
    let chosen = match &access.proxy {
        Some(proxy) => Some(proxy.clone()),
        None if access.direct => None,
        None => from_variables(&access.server, |name| std::env::var(name).ok())?,
    };
    let Some(proxy) = chosen else { return Ok(None) };
    ensure!(
        ["http", "https", "socks5", "socks5h"].contains(&proxy.scheme()),
        "the proxy {} is not http, https or socks5",
        shown(&proxy)
    );
    Ok(Some(proxy))
}

/// The proxy's URL for messages, without its user and password.
pub fn shown(proxy: &Url) -> String {
    let port = proxy.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", proxy.scheme(), proxy.host_str().unwrap_or_default())
}

fn from_variables(server: &Url, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Url>> {
    let value = |name: &str| {
        [name.to_owned(), name.to_lowercase()].iter().filter_map(|it| variable(it)).find(|it| !it.is_empty())
    };
    let name = if server.scheme() == "http" { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let host = server.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let exceptions = value("NO_PROXY").unwrap_or_default().to_lowercase();
    let is_excepted = network::is_loopback(host)
        || exceptions.split(',').any(|entry| excepts(entry.trim(), host, server.port_or_known_default()));
    let Some(proxy) = value(name).filter(|_| !is_excepted) else { return Ok(None) };
    let proxy = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    proxy.parse().map(Some).with_context(|| format!("{name} is not a URL"))
}

fn excepts(entry: &str, host: &str, port: Option<u16>) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let Some((name, only_port)) = planner::etcd::endpoint::split_port(entry) else { return false };
    let is_host =
        match (name.trim_matches(['[', ']']).parse::<IpAddr>(), name.strip_prefix('*').unwrap_or(name)) {
            (Ok(excepted), _) => address == Some(excepted),
            (_, "") => true,
            _ if address.is_some() => false,
            (_, subdomains) if subdomains.starts_with('.') => host.ends_with(subdomains),
            _ => host == name || host.ends_with(&format!(".{name}")),
        };
    is_host && only_port.is_none_or(|only| Some(only) == port)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        from_variables(&server.parse().unwrap(), variable).unwrap().as_ref().map(shown)
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, entry, is_direct) in [
            ("api.corp:6443", "*.corp", true),
            ("api.corp:6443", "x, .CORP", true),
            ("api.corp:6443", "corp", true),
            ("corp:6443", ".corp", false),
            ("api.xcorp:6443", "corp", false),
            ("api.corp:6443", "api.corp:6443", true),
            ("api.corp:6443", "api.corp:443", false),
            ("api.corp", "api.corp:443", true),
            ("10.1.2.3:6443", "10.0.0.0/8", true),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
            ("10.1.2.3:6443", "2.3", false),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("[fd00::1]:6443", "fd00::/8", true),
            ("api.corp", "*", true),
            ("api.corp", "", false),
            ("127.0.0.2", "", true),
        ] {
            let variables = [("https_proxy", "proxy:3128"), ("NO_PROXY", entry)];
            assert_eq!(
                chosen(&format!("https://{server}"), &variables).is_none(),
                is_direct,
                "{server} {entry}"
            );
        }
    }

    #[test]
    fn only_the_schemes_own_variable_counts_and_its_password_is_not_shown() {
        assert_eq!(chosen("https://api", &[("ALL_PROXY", "http://a"), ("HTTP_PROXY", "http://b")]), None);
        assert_eq!(
            chosen("https://api", &[("HTTPS_PROXY", "socks5://u:pw@a:1080")]).unwrap(),
            "socks5://a:1080"
        );
    }
}
