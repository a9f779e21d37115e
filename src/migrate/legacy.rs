//! The legacy side of a move, as the workstation reaches it.

use std::rc::Rc;

use anyhow::Result;
use clients::{crash_point, files};
use planner::handoff::model::Check;
use planner::refusal::Refusal;
use planner::text;
use serde::de::DeserializeOwned;

use super::Options;
use super::plan::{NewSide, Request};
use crate::capi::Reason;
use crate::capi::template::Choices;
use crate::host::Call;
use crate::host::survey::Survey;
use crate::output::report::Report;
use crate::ssh::{Destination, Host, Hosts, on_each};

/// The fields of `check`'s JSON that `migrate` repeats.
const REVIEW: [&str; 4] = ["checks", "changes", "tasks", "workloads"];

pub struct Legacy<'a, 'h> {
    pub hosts: &'a Hosts<'h>,
    pub first: Rc<Host<'h>>,
    pub control_planes: Vec<Rc<Host<'h>>>,
    pub survey: Survey,
    pub options: &'a Options,
    pub report: &'a Report,
}

impl<'a, 'h> Legacy<'a, 'h> {
    pub async fn find(hosts: &'a Hosts<'h>, options: &'a Options, report: &'a Report) -> Result<Self> {
        let first = hosts.first().await?;
        let survey: Survey = first.ask(&Call::Survey).await?;
        let control_planes = hosts.find_nodes(&survey.control_planes, &survey.ca).await?;
        Ok(Self { hosts, first, control_planes, survey, options, report })
    }

    /// Prepares the cluster if it must, and prints the review. `None` if a dry run cannot get that far.
    pub async fn plan<T: DeserializeOwned>(&self, choices: Choices, new_side: NewSide) -> Result<Option<T>> {
        let etcd_ca_key = self.etcd_ca_key().await?;
        if !self.prepare().await? {
            return Ok(None);
        }
        let request = Request { name: self.options.name.clone(), choices, etcd_ca_key, new_side };
        let mut answer = self.first.answer(&Call::Plan(request)).await?;
        let (review, fields) = (std::mem::take(&mut answer.text), REVIEW.map(|it| answer.fields.remove(it)));
        let made = answer.value(self.report)?;
        review.iter().for_each(|block| self.report.say(block));
        REVIEW.iter().zip(fields).for_each(|(name, value)| self.report.set(name, value));
        Ok(Some(made))
    }

    /// `None` if the first control plane has it.
    async fn etcd_ca_key(&self) -> Result<Option<String>> {
        if let Some(path) = &self.options.etcd_ca_key {
            return Ok(Some(String::from_utf8_lossy(&files::read(path)?).into()));
        }
        if self.survey.has_the_etcd_ca_key {
            return Ok(None);
        }
        let mut searched = Vec::new();
        for listed in self.survey.etcd_hosts.chunks(1) {
            match self.hosts.find_each(listed).await?.remove(0) {
                Ok(host) => match host.ask(&Call::EtcdCaKey).await? {
                    None => searched.push(format!("{} lacks it", listed[0].name)),
                    key => return Ok(key),
                },
                Err(error) => searched.push(error.to_string().lines().next().unwrap_or_default().into()),
            }
        }
        let observed = format!("the etcd CA's key is not on {}; {}", self.first.name(), searched.join("; "));
        let fix = "get it from where the installer ran, and add --etcd-ca-key FILE";
        Err(Refusal::new(Reason::KeyMissing, observed, fix).into())
    }

    /// How to reach the legacy hosts later.
    pub fn destinations(&self) -> Vec<Destination> {
        let mut all = self.options.ssh.legacy.clone();
        let found = self.control_planes.iter().map(|host| host.destination());
        all.extend(found.filter(|it| !self.options.ssh.legacy.contains(it)).cloned());
        all
    }

    pub fn needs_backends(&self) -> bool {
        !self.survey.holds_the_endpoint && !self.options.choices.skip.waivers().has(Check::Endpoint)
    }

    pub fn arming_steps(&self) -> Vec<String> {
        let names = text::list(self.control_planes.iter().map(|host| host.name()));
        let arm = format!("Arm {names}, so that `switch` can stop each control plane and start it again.");
        installation(&self.control_planes).into_iter().chain([arm]).collect()
    }

    pub async fn arm(&self) -> Result<()> {
        let arm = async |host: &Rc<Host<'h>>| {
            host.install().await?;
            crash_point::after("install");
            host.answer(&Call::command(["retire", "--on-handoff"])).await?.outcome(self.report)
        };
        on_each(&self.control_planes, arm).await?;
        crash_point::after("arm");
        Ok(())
    }
}

/// The step that installs the binary, if any of `hosts` lacks it.
pub fn installation(hosts: &[Rc<Host<'_>>]) -> Option<String> {
    let lacking = Vec::from_iter(hosts.iter().filter(|it| it.lacks_the_binary()).map(|it| it.name()));
    (!lacking.is_empty()).then(|| format!("Install etcd-handoff on {}.", text::list(lacking)))
}
