use url::Url;

/// The address of a collection, an object or a subresource. Its parts stay text in the URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Resource {
    root: Vec<String>,
    namespace: Option<String>,
    rest: Vec<String>,
}

impl Resource {
    /// `api_version` is `v1` or `GROUP/VERSION`.
    pub fn new(api_version: &str, plural: &str) -> Self {
        let root = if api_version.contains('/') { "apis" } else { "api" };
        let root = std::iter::once(root).chain(api_version.split('/')).map(Into::into).collect();
        Self { root, namespace: None, rest: vec![plural.into()] }
    }

    /// A path that names no resource, such as `/readyz` or `/apis`.
    pub fn path(path: &str) -> Self {
        let root = path.split('/').filter(|part| !part.is_empty()).map(Into::into).collect();
        Self { root, namespace: None, rest: Vec::new() }
    }

    #[must_use]
    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self.clone() }
    }

    /// An object in this collection, or a subresource of this object.
    #[must_use]
    pub fn named(&self, name: &str) -> Self {
        let mut named = self.clone();
        named.rest.push(name.into());
        named
    }

    /// The API group, the plural and the name, if this is one object.
    pub fn parts_of_object(&self) -> Option<(&str, &str, &str)> {
        let group = if let [_, group, _] = self.root.as_slice() { group } else { "" };
        let [plural, name] = self.rest.as_slice() else { return None };
        Some((group, plural, name))
    }

    /// `None` if a part is empty or a dot segment, which would address something else.
    pub fn url(&self, server: &Url) -> Option<Url> {
        if self.parts().any(|part| matches!(part, "" | "." | "..")) {
            return None;
        }
        let mut url = server.clone();
        url.path_segments_mut().ok()?.pop_if_empty().extend(self.parts());
        Some(url)
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        let namespace = self.namespace.iter().flat_map(|namespace| ["namespaces", namespace]);
        self.root.iter().map(String::as_str).chain(namespace).chain(self.rest.iter().map(String::as_str))
    }
}

impl std::fmt::Display for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.parts().try_for_each(|part| write!(f, "/{part}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_path() {
        let server = "https://host/k8s/".parse().unwrap();
        let pods = Resource::new("v1", "pods").within("a");
        assert_eq!(
            pods.named("../b?c").url(&server).unwrap().as_str(),
            "https://host/k8s/api/v1/namespaces/a/pods/..%2Fb%3Fc"
        );
        assert_eq!(pods.named("").url(&server), None);
        assert_eq!(pods.named("..").url(&server), None);
    }
}
