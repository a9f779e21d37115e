//! Which keys move, and where to. Prefixes are plain bytes, as in registry-migrator. No I/O.

use clients::etcd::scan::KeyRange;

use crate::output::report::UsageError;

#[derive(Debug, Clone)]
pub struct Prefixes {
    pub old: String,
    pub new: String,
}

impl Prefixes {
    pub fn new(old: &str, new: &str) -> Result<Self, UsageError> {
        let mistake = if old.is_empty() || new.is_empty() {
            "neither prefix may be empty"
        } else if old == new {
            "the prefixes must differ"
        } else if old.ends_with('/') != new.ends_with('/') {
            "end both prefixes with a slash or neither, or the keys would gain or lose one"
        } else {
            return Ok(Self { old: old.into(), new: new.into() });
        };
        Err(UsageError(format!("cannot move {old:?} to {new:?}: {mistake}")))
    }

    /// Whether the old prefix matches the new one, as /registry matches /registry-gardener.
    pub fn new_lies_under_old(&self) -> bool {
        self.new.starts_with(&self.old)
    }

    /// The keys to move: those under the old prefix, but never the command's own output.
    pub fn sources(&self) -> Vec<KeyRange> {
        let old = KeyRange::under(self.old.as_bytes());
        if !self.new_lies_under_old() {
            return vec![old];
        }
        let new = self.targets();
        let around =
            [KeyRange { start: old.start, end: new.start }, KeyRange { start: new.end, end: old.end }];
        around.into_iter().filter(|range| range.start < range.end).collect()
    }

    pub(super) fn is_source(&self, key: &[u8]) -> bool {
        self.sources().iter().any(|range| (&range.start[..]..&range.end[..]).contains(&key))
    }

    /// The same prefixes without their trailing slashes, if a copy by those takes all that these do.
    pub(super) fn without_slashes(&self) -> Option<Self> {
        let wider = Self::new(self.old.strip_suffix('/')?, self.new.strip_suffix('/')?).ok()?;
        (!self.new_lies_under_old()).then_some(wider)
    }

    pub fn targets(&self) -> KeyRange {
        KeyRange::under(self.new.as_bytes())
    }

    pub fn target_of(&self, source: &[u8]) -> Vec<u8> {
        [self.new.as_bytes(), self.source_suffix(source)].concat()
    }

    pub(super) fn source_of(&self, target: &[u8]) -> Vec<u8> {
        [self.old.as_bytes(), self.target_suffix(target)].concat()
    }

    pub(super) fn reversed(&self) -> Self {
        Self { old: self.new.clone(), new: self.old.clone() }
    }

    pub fn source_suffix<'a>(&self, source: &'a [u8]) -> &'a [u8] {
        source.get(self.old.len()..).unwrap_or_default()
    }

    pub fn target_suffix<'a>(&self, target: &'a [u8]) -> &'a [u8] {
        target.get(self.new.len()..).unwrap_or_default()
    }

    /// Whether the key's copy would itself be a key to move, as when /a/b/b/c goes from /a/b to /a.
    pub fn lands_among_sources(&self, source: &[u8]) -> bool {
        let surplus = self.old.strip_prefix(&self.new);
        surplus.is_some_and(|surplus| self.source_suffix(source).starts_with(surplus.as_bytes()))
    }

    /// The sibling prefix that the old one matches by accident: /registry-gardener for /registry-gardener/x under
    /// /registry.
    pub fn sibling_of<'a>(&self, source: &'a [u8]) -> Option<&'a [u8]> {
        let rest_of_segment = self.source_suffix(source).iter().take_while(|byte| **byte != b'/').count();
        (rest_of_segment > 0 && !self.old.ends_with('/')).then(|| &source[..self.old.len() + rest_of_segment])
    }
}

/// A key as messages show it: any byte may occur in one.
pub fn show(key: &[u8]) -> String {
    key.escape_ascii().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(prefixes: &Prefixes, key: &str) -> bool {
        prefixes.is_source(key.as_bytes())
    }

    #[test]
    fn its_own_output_is_never_a_source() {
        let prefixes = Prefixes::new("/registry", "/registry-gardener").unwrap();
        for key in ["/registry", "/registry/a", "/registry-a/b", "/registry-gardenes"] {
            assert!(moves(&prefixes, key), "{key}");
            assert!(!moves(&prefixes, &show(&prefixes.target_of(key.as_bytes()))), "{key}");
        }
    }

    #[test]
    fn a_copy_that_would_be_a_source_is_noticed() {
        let prefixes = Prefixes::new("/a/b", "/a").unwrap();
        assert!(prefixes.lands_among_sources(b"/a/b/b/c"));
        assert!(!prefixes.lands_among_sources(b"/a/b/c"));
    }

    #[test]
    fn a_copy_without_slashes_covers_one_with_them_unless_it_left_keys_out() {
        let wider = |old, new| Prefixes::new(old, new).unwrap().without_slashes().map(|it| it.old);
        assert_eq!(wider("/a/", "/a-b/").as_deref(), Some("/a"));
        // From /a to /a/b, the key /a/bc counts as a target.
        assert_eq!(wider("/a/", "/a/b/"), None);
        assert_eq!(wider("/a", "/b"), None);
    }

    #[test]
    fn a_sibling_continues_the_last_segment() {
        let prefixes = Prefixes::new("/registry", "/new").unwrap();
        assert_eq!(prefixes.sibling_of(b"/registry-gardener/a/b").unwrap(), b"/registry-gardener");
        assert_eq!(prefixes.sibling_of(b"/registry/a"), None);
        assert_eq!(Prefixes::new("/registry/", "/new/").unwrap().sibling_of(b"/registry/a"), None);
    }

    #[test]
    fn prefixes_that_cannot_be_meant_are_usage_errors() {
        for (old, new) in [("", "/a"), ("/a", ""), ("/a", "/a"), ("/a/", "/b")] {
            assert!(Prefixes::new(old, new).is_err(), "{old} {new}");
        }
    }
}
