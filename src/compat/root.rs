//! Exported at the crate's root.

pub mod member_replace {
    pub use crate::repair::member::{Options, ReplaceReason, SetOptions, run};
}

pub mod prefix_migrate {
    pub use crate::repair::prefix::{Mode, Options, PrefixReason, Prefixes, run};
}

pub mod storage_migrate {
    pub use crate::repair::storage::{
        EtcdOptions, Method, MigrationApi, Options, StorageReason, manifests, run,
    };
}

pub mod systemd {
    pub use crate::node::systemd::{is_init, quote, systemctl};
}
