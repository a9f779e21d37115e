//! Release numbers of etcd and Kubernetes.

use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// `None` for a tag such as `3.5` or `latest`, which may stand for any patch release.
    pub fn exact(tag: &str) -> Option<Self> {
        tag.parse().ok().filter(|version: &Self| tag.contains(&version.to_string()))
    }

    /// How many minor releases this is ahead of `other`; negative if behind.
    pub fn minors_ahead_of(self, other: Self) -> i64 {
        let position = |version: Self| i64::from(version.major) * 1000 + i64::from(version.minor);
        position(self) - position(other)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a version such as 3.5.21")]
pub struct NotAVersion(String);

/// Takes `3.5.21`, and tags such as `v1.34.3+vmware.1` or `3.5.21-0`. A missing patch number is 0.
impl FromStr for Version {
    type Err = NotAVersion;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.trim().trim_start_matches('v').split(['-', '+', '_', '@']).next().unwrap_or_default();
        match numbers.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self::new(major, minor, patch)),
            Ok(&[major, minor]) => Ok(Self::new(major, minor, 0)),
            _ => Err(NotAVersion(text.into())),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl serde::Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_release_numbers_and_image_tags() {
        for text in ["3.5.21", "v3.5.21", "3.5.21-0", "v3.5.21_vmware.4", "3.5.21+x\n"] {
            assert_eq!(text.parse::<Version>().unwrap(), Version::new(3, 5, 21), "{text}");
        }
        for text in ["", "latest", "3", "3.x.1", "stable-1.30"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
        assert_eq!(
            ["3.5.0-0", "3.5", "v3.5-0", "latest"].map(|it| Version::exact(it).is_some()),
            [true, false, false, false]
        );
    }
}
