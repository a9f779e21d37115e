//! Reads the fields that a type names out of a Kubernetes object that someone wrote.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

/// Declares structs that hold some of an object's fields. A field that is absent or null has its default.
#[macro_export]
macro_rules! partial_types {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $item
    )*};
}

/// A variable of clusterctl, such as `${COUNT}`, counts as unset in a field that is not text.
///
/// The error names the object and the field, but never the value, which may be a credential.
pub fn typed<T: DeserializeOwned>(object: &Value) -> Result<T> {
    let mut rest = object.clone();
    loop {
        let error = match serde_path_to_error::deserialize(&rest) {
            Ok(typed) => return Ok(typed),
            Err(error) => error,
        };
        let path = Vec::from_iter(error.path());
        let field = match path.split_last() {
            Some((Segment::Map { key }, parents)) => {
                let parent = parents.iter().try_fold(&mut rest, |value, segment| match segment {
                    Segment::Seq { index } => value.get_mut(index),
                    other => value.get_mut(other.to_string()),
                });
                parent.and_then(|parent| parent.as_object_mut()?.shift_remove(key))
            }
            _ => None,
        };
        if field.is_some_and(|it| it.is_null() || it.as_str().is_some_and(|text| text.contains("${"))) {
            continue;
        }
        let cause = complaint(&error.inner().to_string());
        let name = [&object["kind"], &object["metadata"]["name"]].into_iter().filter_map(Value::as_str);
        return Err(anyhow!("in the {}, {} {cause}", crate::text::joined(name, " "), error.path()));
    }
}

/// serde's message, in the words of YAML and without the value.
fn complaint(message: &str) -> String {
    if let Some(field) = message.strip_prefix("missing field ") {
        return format!("lacks {field}");
    }
    let expected = match message.rsplit(", expected ").next().filter(|_| message.starts_with("invalid ")) {
        Some("a string") => "text; put it in quotes",
        Some("a boolean") => "true or false, without quotes",
        Some("a sequence") => "a list",
        Some("u16") => "a port number, without quotes",
        Some("usize" | "i32" | "i64") => "a whole number, without quotes",
        Some(other)
            if other == "a map" || other.starts_with("struct ") || other.starts_with(char::is_uppercase) =>
        {
            "a mapping"
        }
        _ => message.strip_prefix("expected ").unwrap_or("of another type"),
    };
    format!("must be {expected}")
}
