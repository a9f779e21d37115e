//! The Go templates in a class's patches, with those of Sprig's functions that classes commonly use.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use gotmpl::{Template, TemplateError, Value};
use regex_lite::Regex;

/// A template function whose arguments are converted to text. It returns `None` if they are invalid.
type OnText = fn(&[&str]) -> Option<Value>;

const ON_TEXT: [(&str, OnText); 16] = [
    ("b64enc", |it| text(BASE64_STANDARD.encode(it.first()?))),
    ("contains", |it| Some(Value::Bool(it.get(1)?.contains(it[0])))),
    ("hasPrefix", |it| Some(Value::Bool(it.get(1)?.starts_with(it[0])))),
    ("hasSuffix", |it| Some(Value::Bool(it.get(1)?.ends_with(it[0])))),
    ("indent", |it| text(indented(it)?)),
    ("nindent", |it| text(format!("\n{}", indented(it)?))),
    ("lower", |it| text(it.first()?.to_lowercase())),
    ("upper", |it| text(it.first()?.to_uppercase())),
    ("quote", |it| text(serde_json::to_string(it.first()?).ok()?)),
    ("replace", |it| text(it.get(2)?.replace(it[0], it[1]))),
    ("trim", |it| text(it.first()?.trim())),
    ("trimPrefix", |it| text(it.get(1)?.strip_prefix(it[0]).unwrap_or(it[1]))),
    ("trimSuffix", |it| text(it.get(1)?.strip_suffix(it[0]).unwrap_or(it[1]))),
    ("regexReplaceAll", |it| text(Regex::new(it.first()?).ok()?.replace_all(it.get(1)?, *it.get(2)?))),
    ("semver", |it| {
        let version = version(it.first()?)?;
        let parts = [("Major", version.major), ("Minor", version.minor), ("Patch", version.patch)];
        Some(Value::from_entries(parts.map(|(name, number)| (name.into(), Value::Uint(number)))))
    }),
    ("semverCompare", |it| {
        // The semver crate and Sprig agree only on constraints that begin with `<` or `>`.
        let constraint =
            Some(it.first()?.replace('v', "")).filter(|it| it.trim_start().starts_with(['<', '>']))?;
        Some(Value::Bool(semver::VersionReq::parse(&constraint).ok()?.matches(&version(it.get(1)?)?)))
    }),
];

pub fn render(source: &str, variables: &serde_json::Value) -> Result<String> {
    let mut template = Template::new("patch")
        .func("default", |it| {
            Ok(it.iter().rev().find(|it| it.is_truthy()).or(it.first()).cloned().unwrap_or(Value::Nil))
        })
        .func("empty", |it| Ok(Value::Bool(!it.iter().any(Value::is_truthy))))
        .func("list", |it| Ok(Value::List(it.into())));
    for (name, function) in ON_TEXT {
        template = template.func(name, move |arguments| {
            let texts: Vec<_> = arguments.iter().map(ToString::to_string).collect();
            function(&Vec::from_iter(texts.iter().map(String::as_str))).ok_or_else(|| {
                TemplateError::Exec(format!("{name} cannot be worked out here with these arguments"))
            })
        });
    }
    Ok(template.parse(source)?.execute_to_string(&gotmpl::to_value(variables)?)?)
}

fn text(text: impl AsRef<str>) -> Option<Value> {
    Some(Value::String(text.as_ref().into()))
}

fn indented(arguments: &[&str]) -> Option<String> {
    let margin = " ".repeat(arguments.first()?.parse::<u8>().ok()?.into());
    Some(format!("{margin}{}", arguments.get(1)?.replace('\n', &format!("\n{margin}"))))
}

fn version(text: &str) -> Option<semver::Version> {
    text.trim_start_matches('v').parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renders_as_cluster_api_would_or_fails() {
        let variables = serde_json::json!({"v": "v1.34.3", "pod": "ip: a\n", "list": ["x"], "off": false});
        for (source, expected) in [
            (r#"{{ $v := semver .v }}{{ printf "v%d.%d" $v.Major $v.Minor }}"#, "v1.34"),
            (r#"{{ printf "%q" (regexReplaceAll "(ip:).*" .pod (printf "$1 %s" "b")) }}"#, r#""ip: b\n""#),
            (r#"{{ semverCompare ">= v1.31" .v }} {{ gt (len .list) 0 }}"#, "true true"),
            (r#"{{ .missing | default "d" | quote }}{{ if .missing }}x{{ end }} {{ .off }}"#, r#""d" false"#),
        ] {
            assert_eq!(render(source, &variables).unwrap(), expected);
        }
        assert!(render("{{ sha256sum .v }}", &variables).is_err());
    }
}
