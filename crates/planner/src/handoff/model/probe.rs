//! The questions that cost too much to ask in every observation. The planner asks each when it needs the answer.

use super::ClaimId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    // This machine
    /// Its member's peer port is open, though it may not serve clients yet.
    MemberListens,
    LocalApiClosed,
    /// Its Node is Ready, and its cloud controller, if it has one, has initialized it.
    NodeIsReady,
    OwnNodeIsGone,
    // API servers
    /// That of the machine in this place is ready, reads a Secret and has the machine's Node.
    ApiServerIsReady(ClaimId),
    /// That of any verified machine.
    NewApiServerIsReady,
    /// Any legacy one, at its own address.
    LegacyApiServerIsReady,
    /// A legacy one, or that of a verified machine that is not leaving.
    AnyApiServerIsReady,
    /// That of each legacy node whose agent is signed in.
    ArmedNodesServe,
    // The control-plane endpoint
    EndpointLeadsToEvery,
    /// It leads to every other new machine, and some connections get no answer. So does a load balancer that has
    /// this machine too, and cannot route a machine to itself.
    EndpointLeadsToTheOthers,
    EndpointLeadsToAny,
    /// It leads to another API server than this machine's.
    EndpointLeadsElsewhere,
    LegacyEndpointLeadsHere,
    /// The legacy endpoint leads to a legacy API server.
    EndpointLeadsToLegacy,
    /// No worker's kubelet is known to use a legacy control plane's own address.
    KubeletsUseTheEndpoint,
    /// The legacy endpoint and the new one are two names of one address.
    EndpointsAreOne,
    // The cluster's objects
    /// They can be read. The reading goes into the run's `Watch`.
    VitalSigns,
    KubeadmConfigClean,
    AccessRulesAsFound,
    /// What kubeadm wrote has been undone.
    ObjectsAsFound,
    ResultPublished,
    NodeIsGone(ClaimId),
    /// By its index in the record.
    LegacyNodeIsGone(usize),
}
