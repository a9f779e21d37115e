//! Machines that are kind nodes, with real systemd, containerd and kubelet, on a private Docker engine.

mod engine;
mod image;
mod node;

pub use engine::{Engine, NETWORK};
pub use image::{BASE_IMAGE, NODE_IMAGE, STOCK_IMAGE_VARIABLE};
pub(crate) use node::Node;
