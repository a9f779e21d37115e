//! The part of `tonic-prost-build` that etcd-client's build script calls, with the
//! `.proto` files parsed by protox, so that building needs no protoc.

use std::io;
use tonic_build::manual;

/// Starts a code generation run.
pub fn configure() -> ClientStubs {
    ClientStubs
}

/// Generates messages and gRPC clients, never servers.
pub struct ClientStubs;

impl ClientStubs {
    pub fn build_server(self, wanted: bool) -> Self {
        assert!(!wanted, "only client stubs can be generated");
        self
    }

    pub fn compile_protos(self, protos: &[&str], includes: &[&str]) -> io::Result<()> {
        let descriptors = protox::compile(protos, includes).map_err(io::Error::other)?;
        let mut messages = prost_build::Config::new();
        messages.service_generator(Box::new(self));
        messages.compile_fds(descriptors)
    }
}

impl prost_build::ServiceGenerator for ClientStubs {
    fn generate(&mut self, service: prost_build::Service, code: &mut String) {
        let prost_build::Service { name, proto_name, package, .. } = &service;
        let empty = manual::Service::builder().name(name).package(package);
        let described = service.methods.iter().map(describe).fold(empty, manual::ServiceBuilder::method);
        let stub = tonic_build::CodeGenBuilder::new().generate_client(&described.build(), "");
        // The builder has one name for Rust and for the wire, but `Kv` is routed as `KV`.
        *code += &stub.to_string().replace(&format!("{package}.{name}"), &format!("{package}.{proto_name}"));
    }
}

fn describe(rpc: &prost_build::Method) -> manual::Method {
    // The stub is a submodule of the one that holds the messages.
    let mut method = manual::Method::builder()
        .name(&rpc.name)
        .route_name(&rpc.proto_name)
        .input_type(format!("super::{}", rpc.input_type))
        .output_type(format!("super::{}", rpc.output_type))
        .codec_path("tonic_prost::ProstCodec");
    if rpc.client_streaming {
        method = method.client_streaming();
    }
    if rpc.server_streaming {
        method = method.server_streaming();
    }
    method.build()
}
