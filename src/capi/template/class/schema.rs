//! The fields of a ClusterClass that are read, in v1beta1 and v1beta2.

use planner::gate::cluster_api::Reference;
use serde_json::{Map, Value};

use crate::capi::template::schema::Variable;

planner::partial_types! {
    pub struct Class {
        pub control_plane: Part,
        pub infrastructure: Part,
        pub variables: Vec<Variable>,
        pub patches: Vec<Patch>,
    }

    /// The aliases are v1beta1's names.
    pub struct Part {
        #[serde(alias = "ref")]
        pub template_ref: Reference,
        #[serde(alias = "namingStrategy")]
        pub naming: Source,
        pub metadata: Value,
        pub machine_infrastructure: Option<Box<Part>>,
    }

    pub struct Patch {
        pub name: String,
        pub enabled_if: Option<String>,
        pub external: Map<String, Value>,
        pub definitions: Vec<Definition>,
    }

    pub struct Definition {
        pub selector: Selector,
        pub json_patches: Vec<Operation>,
    }

    pub struct Selector {
        pub api_version: String,
        pub kind: String,
        pub match_resources: Matches,
    }

    pub struct Matches {
        pub control_plane: bool,
        pub infrastructure_cluster: bool,
    }

    pub struct Operation {
        pub op: String,
        pub path: String,
        pub value: Value,
        pub value_from: Source,
    }

    pub struct Source {
        /// A Go template.
        pub template: Option<String>,
        pub variable: Option<String>,
    }
}
