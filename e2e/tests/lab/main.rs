//! Tests on real processes, in one binary to save link time. Run them with `e2e/run test`.

mod capi;
mod distance;
mod faults;
mod guest;
mod handoff;
mod harness;
mod kubeconfig;
mod layouts;
mod member_replace;
mod prefix_migrate;
mod real;
mod reboots;
mod recover;
mod release;
mod scenarios;
mod several;
mod storage_migrate;
mod switch;
mod workstation;
