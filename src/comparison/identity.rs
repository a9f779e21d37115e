//! A node's own address and name, which no other machine can use.

use std::net::IpAddr;

#[derive(Debug, Clone, Default)]
pub struct Identity {
    pub address: Option<IpAddr>,
    pub name: Option<String>,
}

impl Identity {
    pub fn is_in(&self, value: &str) -> bool {
        self.address.is_some_and(|own| mentions(value, own))
            || self.name.as_ref().is_some_and(|own| names(value, own))
    }
}

/// Whether `value` has the node's name as a host, and not as part of a path or of a longer name.
pub fn names(value: &str, node: &str) -> bool {
    let mut hosts = value.split([',', '=', ';']).map(|part| part.rsplit("://").next().unwrap_or(part));
    hosts.any(|host| host.split([':', '/']).next() == Some(node))
}

pub fn mentions(value: &str, address: IpAddr) -> bool {
    words(value, address).any(|word| word.parse() == Ok(address))
}

pub fn replace_address(value: &str, old: IpAddr, new: IpAddr) -> String {
    let replaced = |word: &str| if word.parse() == Ok(old) { new.to_string() } else { word.into() };
    words(value, old).map(replaced).collect()
}

/// `value` in parts, each with only such characters as the address has, or with none of them.
fn words(value: &str, address: IpAddr) -> impl Iterator<Item = &str> {
    let separator = if address.is_ipv4() { '.' } else { ':' };
    let fits = move |c: char| c.is_ascii_hexdigit() || c == separator;
    value
        .split_inclusive(move |c| !fits(c))
        .flat_map(move |part| <[&str; 2]>::from(part.split_at(part.trim_end_matches(|c| !fits(c)).len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_address_is_replaced() {
        let replaced =
            |text, old: &str, new: &str| replace_address(text, old.parse().unwrap(), new.parse().unwrap());
        assert_eq!(
            replaced("https://10.0.0.2:1,10.0.0.25,é10.0.0.2", "10.0.0.2", "1.1.1.1"),
            "https://1.1.1.1:1,10.0.0.25,é1.1.1.1"
        );
        assert_eq!(replaced("[fd00::2]:1,fd00::25", "fd00::2", "fd00::3"), "[fd00::3]:1,fd00::25");
    }
}
