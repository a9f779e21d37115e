//! Where the legacy cluster's workloads can run. This reads every pod, so the hooks do without it.

use anyhow::Result;
use planner::add_on::Component;
use planner::gate::stranded::hosts::NodeList;
use planner::gate::stranded::registration::Registration;
use planner::gate::stranded::survey::{NewNodes, Outcome, Survey};
use planner::gate::stranded::volumes::VolumeList;
use planner::gate::{Controller, ControllerKind};
use strum::VariantArray;

use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::scheduling;

pub struct Placement {
    pub outcome: Outcome,
    /// The DaemonSets and Deployments that an add-on might double.
    pub running: Vec<Component>,
    /// Why some objects were not read.
    pub gaps: Vec<String>,
}

impl Placement {
    /// `planned` gets what the control planes share. `offered` are the components of the template's add-ons.
    pub async fn read(
        objects: &Objects,
        planned: impl FnOnce(&Registration) -> NewNodes,
        offered: &[Component],
    ) -> Result<Self> {
        let (mut nodes, mut volumes) = (NodeList::default(), VolumeList::default());
        scheduling::nodes(objects, |node| nodes.add(node)).await?;
        // One damaged object does not stop a move, so the other kinds are still read.
        let mut reads = vec![scheduling::volumes(objects, |volume| volumes.add(&volume)).await];
        let (mut survey, mut running) = (Survey::new(nodes, volumes, planned), Vec::<Component>::new());
        reads.push(scheduling::unfinished_pods(objects, |pod| survey.pod(&pod)).await);
        for kind in ControllerKind::VARIANTS {
            let may_be_an_add_on =
                !offered.is_empty() && matches!(kind, ControllerKind::DaemonSet | ControllerKind::Deployment);
            let visit = |controller: Controller| {
                survey.controller(&controller);
                if may_be_an_add_on && !controller.is_idle {
                    let found = Component::of(&controller.workload, &controller.template.spec);
                    let is_news =
                        found.purpose.is_some() && running.iter().all(|it| it.purpose != found.purpose);
                    if is_news || offered.iter().any(|it| it.workload == found.workload) {
                        running.push(found);
                    }
                }
            };
            reads.push(scheduling::controllers(objects, *kind, visit).await);
        }
        let gaps = reads.into_iter().filter_map(|read| Some(format!("{:#}", read.err()?))).collect();
        Ok(Self { outcome: survey.finish(), running, gaps })
    }
}
