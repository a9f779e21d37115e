//! Lists a collection through the API, one page in memory at a time.

use anyhow::{Context, Result};
use clients::kube::Request;
use serde::de::DeserializeOwned;

use super::objects::Collection;

/// About 2 MB of pods.
const PAGE_SIZE: &str = "250";

planner::partial_types! {
    struct Page<T: Default> {
        metadata: Metadata,
        items: Option<Vec<T>>,
    }

    struct Named {
        metadata: Metadata,
    }

    struct Metadata {
        namespace: Option<String>,
        name: String,
        r#continue: String,
    }
}

/// Gives `visit` each object with its path, in the order of etcd's keys. `send` asks an API server.
pub async fn each<T: Default + DeserializeOwned>(
    collection: &Collection,
    namespace: Option<&str>,
    send: impl AsyncFn(Request) -> Result<Vec<u8>>,
    mut visit: impl FnMut(&str, T),
) -> Result<()> {
    let all = collection.all();
    let request =
        Request::get(&namespace.map_or(all.clone(), |it| all.within(it))).query(&[("limit", PAGE_SIZE)]);
    let mut next = String::new();
    loop {
        let answer = send(request.clone().query(&[("continue", &next)])).await?;
        // serde's error could quote a value.
        let pages =
            serde_json::from_slice::<Page<Named>>(&answer).ok().zip(serde_json::from_slice(&answer).ok());
        let (names, objects): (_, Page<T>) =
            pages.with_context(|| format!("cannot decode the API's list of {}", collection.plural))?;
        for (Named { metadata }, object) in
            names.items.into_iter().flatten().zip(objects.items.into_iter().flatten())
        {
            let Metadata { namespace, name, .. } = metadata;
            visit(&namespace.map(|it| format!("{it}/{name}")).unwrap_or(name), object);
        }
        next = names.metadata.r#continue;
        if next.is_empty() {
            return Ok(());
        }
    }
}
