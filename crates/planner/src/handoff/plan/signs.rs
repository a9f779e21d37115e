//! Judges the vital signs: whether the cluster's own traffic goes on without the side that has stopped.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use super::details::required_endpoints;
use crate::handoff::model::{Check, Probes, Record, Standby, Subject, Watch, WatchedLease, runs_on};
use crate::refusal::Refusal;
use crate::text;

/// A controller that crashes on winning its Lease does so within this time.
const STABLE_FOR: Duration = Duration::from_secs(10);
/// Time to win the Lease, and to fill the caches of a large cluster.
const WORKS_WITHIN: Duration = Duration::from_secs(120);
/// On the way back a legacy one can take over, so the new one gets less patience.
const WORKS_ON_THE_WAY_BACK_WITHIN: Duration = Duration::from_secs(40);
/// An API server checks each APIService twice a minute, and a kubelet retries a mirror pod once.
const MENDS_WITHIN: Duration = Duration::from_secs(70);
/// Time for a holder that has lost its Lease to be restarted.
const RESTART: Duration = Duration::from_secs(15);
/// The renewal of a longer Lease is not awaited. It counts once it has run out.
const LONGEST_AWAITED: Duration = Duration::from_secs(300);
/// An operator that is uninstalled leaves its Lease behind. After this time, nobody needs to hear of it.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const MOST_NAMED: usize = 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub subject: Subject,
    /// Completes a sentence that begins with the subject.
    pub cause: String,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub failed: Vec<Fault>,
    pub pending: Vec<Subject>,
}

enum Sign {
    Holds,
    Pending,
    Fails(String),
}

pub struct Signs<'a> {
    pub watch: &'a Watch,
    pub record: &'a Record,
    /// What the operator has waived.
    pub skipped: BTreeSet<Subject>,
    /// The revision after which a renewal is proof, with the probes made since. `None` while the sides still change.
    pub proof: Option<(i64, &'a Probes)>,
}

impl Signs<'_> {
    pub fn verdict(&self) -> Verdict {
        let leases = self.leases().map(|(subject, it)| (subject.clone(), self.of_lease(subject, it)));
        let faults = self.faults().map(|(subject, cause)| (subject.clone(), self.of_fault(cause)));
        let controllers = self.controllers().map(|it| (Subject::Controller(it), self.of_controller(it)));
        let mut verdict = Verdict::default();
        for (subject, sign) in leases.chain(controllers).chain(faults) {
            match sign {
                Sign::Holds => {}
                Sign::Pending => verdict.pending.push(subject),
                Sign::Fails(cause) => verdict.failed.push(Fault { subject, cause }),
            }
        }
        // The verdict cannot wait for the other Nodes that have fallen silent, so it names them too.
        if verdict.failed.iter().any(|fault| matches!(fault.subject, Subject::Node(_))) {
            let is_silent = |subject: &Subject, it: &WatchedLease| {
                matches!(subject, Subject::Node(_)) && self.watch.silence(it) > it.lease.duration / 4
            };
            let others = verdict.pending.iter().filter_map(|it| self.watch.leases.get_key_value(it));
            verdict
                .failed
                .extend(others.filter(|(subject, it)| is_silent(subject, it)).map(|it| self.silent(it)));
        }
        verdict
    }

    /// What fails in the latest reading alone, for `status`.
    pub fn failing_now(&self) -> Vec<Fault> {
        let leases = self.leases().filter(|(subject, it)| self.is_overdue(subject, it));
        let controllers = self.controllers().filter_map(|controller| {
            let cause = self.stalled(self.watch.leases.get(&controller.lease())?)?;
            Some(Fault { subject: Subject::Controller(controller), cause })
        });
        leases.map(|it| self.silent(it)).chain(controllers).chain(self.faults().map(Fault::of)).collect()
    }

    /// How many Nodes count, and how many other Leases.
    pub fn counts(&self) -> (usize, usize) {
        let nodes = self.leases().filter(|(subject, _)| matches!(subject, Subject::Node(_))).count();
        (nodes, self.leases().count() - nodes)
    }

    /// For the baseline: what seems to fail, though a wrong clock or a recent start may be the cause.
    pub fn doubtful(&self) -> Vec<&Subject> {
        let leases = self.leases().filter(|(_, it)| self.watch.is_late(it) && !it.has_changed);
        let leases = leases.filter(|(_, it)| it.lease.duration <= LONGEST_AWAITED);
        let machines =
            self.faults().map(|(subject, _)| subject).filter(|it| matches!(it, Subject::Machine(_)));
        leases.map(|(subject, _)| subject).chain(machines).collect()
    }

    /// For the baseline, once the doubtful have had their time.
    pub fn failing_before(&self) -> Vec<Fault> {
        let has_stopped = |(subject, it): &(&Subject, &WatchedLease)| match subject {
            Subject::Node(_) => self.watch.is_late(it),
            _ => self.watch.silence(it) > it.lease.duration,
        };
        self.leases()
            .filter(has_stopped)
            .map(|it| self.silent(it))
            .chain(self.faults().map(Fault::of))
            .collect()
    }

    fn counts_at_all(&self, subject: &Subject) -> bool {
        let is_left_out = |it: &Subject| {
            self.skipped.contains(it)
                || self.record.switch.as_ref().is_some_and(|switch| switch.excused.contains(it))
        };
        !is_left_out(subject)
            && match subject {
                Subject::Machine(name) => !is_left_out(&Subject::Node(name.clone())),
                Subject::Controller(controller) => !is_left_out(&controller.lease()),
                _ => true,
            }
    }

    fn is_legacy_node(&self, name: &str) -> bool {
        self.record.legacy.nodes.iter().any(|node| node.name == name)
    }

    fn leases(&self) -> impl Iterator<Item = (&Subject, &WatchedLease)> {
        let began_at = self.record.switch.as_ref().and_then(|it| humantime::parse_rfc3339(&it.began_at).ok());
        let began_at = began_at.unwrap_or(self.watch.read_at);
        // Without workers the legacy endpoint may be given up, and then the retired nodes' kubelets lose the API.
        let keeps_the_endpoint =
            self.record.legacy.endpoint.iter().all(|it| required_endpoints(self.record).contains(it));
        let controllers = Standby::CONTROLLERS.map(Standby::lease);
        self.watch.leases.iter().filter(move |(subject, it)| {
            self.counts_at_all(subject)
                && match subject {
                    Subject::Node(name) => {
                        !it.is_departing && (keeps_the_endpoint || !self.is_legacy_node(name))
                    }
                    _ => !controllers.contains(subject) && was_in_use(it, began_at),
                }
        })
    }

    fn faults(&self) -> impl Iterator<Item = (&Subject, &String)> {
        self.watch.faults.iter().filter(|(subject, _)| self.counts_at_all(subject))
    }

    fn controllers(&self) -> impl Iterator<Item = Standby> {
        Standby::CONTROLLERS.into_iter().filter(|it| self.counts_at_all(&Subject::Controller(*it)))
    }

    fn has_had(&self, time: Duration) -> bool {
        self.proof.is_some_and(|(_, probes)| self.watch.age(probes.created_at) > time)
    }

    /// A Node gets half of its Lease's duration. The other half is for a legacy API server to start, before the
    /// Node turns NotReady. Any other Lease may have to run out before a successor takes it.
    fn is_overdue(&self, subject: &Subject, watched: &WatchedLease) -> bool {
        let duration = watched.lease.duration;
        let limit = if matches!(subject, Subject::Node(_)) { duration / 2 } else { 2 * duration + RESTART };
        self.watch.silence(watched) > limit
    }

    fn of_lease(&self, subject: &Subject, watched: &WatchedLease) -> Sign {
        let WatchedLease { lease, .. } = watched;
        if !self.is_overdue(subject, watched) {
            let is_renewed = self.proof.is_some_and(|(revision, _)| lease.revision > revision);
            return if is_renewed || lease.duration > LONGEST_AWAITED { Sign::Holds } else { Sign::Pending };
        }
        // A legacy control plane's kubelet is restarted as the last part of its retirement.
        let is_restarting = matches!(subject, Subject::Node(name) if self.is_legacy_node(name))
            && !self.has_had(lease.duration / 4);
        match self.watch.has_been_watched(watched) && !is_restarting {
            true => Sign::Fails(self.silent((subject, watched)).cause),
            false => Sign::Pending,
        }
    }

    fn silent(&self, (subject, watched): (&Subject, &WatchedLease)) -> Fault {
        let silence = text::duration(self.watch.silence(watched));
        let cause = match subject {
            Subject::Node(_) => format!("has not renewed its Lease for {silence}"),
            _ => format!("has not been renewed for {silence}, and its holder is {}", watched.lease.holder),
        };
        Fault { subject: subject.clone(), cause }
    }

    fn of_fault(&self, cause: &str) -> Sign {
        if self.has_had(MENDS_WITHIN) { Sign::Fails(cause.into()) } else { Sign::Pending }
    }

    /// client-go gives up a Lease that it could not renew for two thirds of its duration.
    fn stalled(&self, leader: &WatchedLease) -> Option<String> {
        let has_stalled = self.watch.silence(leader) > leader.lease.duration * 2 / 3;
        has_stalled.then(|| format!("won its Lease as {}, and then stopped renewing it", leader.lease.holder))
    }

    fn of_controller(&self, controller: Standby) -> Sign {
        let Some((revision, probes)) = self.proof else { return Sign::Pending };
        let leader = self.watch.leases.get(&controller.lease());
        let renewing = leader.filter(|it| it.lease.revision > revision);
        if let Some(cause) =
            renewing.filter(|it| self.watch.has_been_watched(it)).and_then(|it| self.stalled(it))
        {
            return Sign::Fails(cause);
        }
        let holder = leader.map(|it| &it.lease.holder);
        let Some((worked_at, worker)) = probes.worked.get(&controller) else {
            let is_going_back = !self.record.phase.stops_the_legacy_side();
            let limit = if is_going_back { WORKS_ON_THE_WAY_BACK_WITHIN } else { WORKS_WITHIN };
            let cause = format!("has done no work in {}", text::duration(limit));
            return if self.has_had(limit) { Sign::Fails(cause) } else { Sign::Pending };
        };
        if let Some(worker) = worker.as_ref().filter(|worker| holder != Some(worker)) {
            return Sign::Fails(format!("did its work as {worker}, and then lost its Lease"));
        }
        if let Some(legacy) =
            self.legacy_leader(controller).filter(|_| self.record.phase.stops_the_legacy_side())
        {
            return Sign::Fails(format!("still leads on the legacy side, as {legacy}"));
        }
        let is_proven =
            holder.zip(self.record.switch.as_ref()).is_some_and(|(it, switch)| switch.leaders.contains(it));
        let silence = leader.map_or(Duration::ZERO, |it| self.watch.silence(it));
        let is_stable = self.watch.age(*worked_at) >= STABLE_FOR + silence;
        let is_running = leader.is_none_or(|it| !self.watch.is_late(it));
        if is_running && (is_proven || is_stable) { Sign::Holds } else { Sign::Pending }
    }

    /// The controller's identity, if a legacy control plane holds its Lease.
    pub fn legacy_leader(&self, controller: Standby) -> Option<&str> {
        let holder = &self.watch.leases.get(&controller.lease())?.lease.holder;
        self.record.legacy.nodes.iter().any(|node| runs_on(holder, &node.name)).then_some(holder)
    }

    pub fn has_new_leader(&self, controller: Standby) -> bool {
        let worker = self.proof.and_then(|(_, probes)| probes.worked.get(&controller)?.1.as_ref());
        worker
            .zip(self.watch.leases.get(&controller.lease()))
            .is_some_and(|(worker, it)| *worker != it.lease.holder)
    }

    /// The new machines' controllers that have failed. One would keep a legacy one from leading.
    pub fn broken(&self, verdict: &Verdict) -> BTreeSet<Standby> {
        let has_failed =
            |it: &Standby| verdict.failed.iter().any(|fault| fault.subject == Subject::Controller(*it));
        self.controllers().filter(|it| has_failed(it) && self.legacy_leader(*it).is_none()).collect()
    }
}

/// Whether a leader-election Lease was there when the switch began, and had not been left behind long before.
fn was_in_use(WatchedLease { lease, .. }: &WatchedLease, began_at: SystemTime) -> bool {
    lease.created_at <= began_at && lease.written_at + lease.duration + ABANDONED_AFTER > began_at
}

impl Fault {
    fn of((subject, cause): (&Subject, &String)) -> Self {
        Self { subject: subject.clone(), cause: cause.clone() }
    }

    /// The likely cause, and how to go on without this sign.
    fn advice(&self) -> String {
        match &self.subject {
            Subject::Node(_) => "such a kubelet probably reaches no new API server: see `server:` in its \
                /etc/kubernetes/kubelet.conf, and whether that leads to the new machines from there; for a Node that \
                is down, add --skip-node NAME"
                .into(),
            Subject::Lease(_) => "its holder probably uses a legacy control plane's address, or the Service \
                kubernetes does not lead to the new machines: see its log; if it is gone for good, add --skip-lease \
                NAMESPACE/NAME"
                .into(),
            Subject::ApiService(_) => {
                "see `kubectl describe apiservice`, and give the new machines a route to its pods".into()
            }
            Subject::Machine(name) => format!("see `journalctl -u kubelet` on {name}"),
            Subject::Controller(controller) => format!(
                "{controller} probably crashes once it leads, over a flag or a file that differs from the legacy \
                 ones: see its log under /var/log/pods on that machine"
            ),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.subject, self.cause)
    }
}

pub fn describe(faults: &[Fault]) -> String {
    text::first(faults, MOST_NAMED, "; ")
}

/// `when` begins the sentence, and `then` ends the fix.
pub fn refusal(when: &str, faults: &[Fault], then: &str) -> Refusal {
    let mut advice: Vec<_> = faults.iter().map(Fault::advice).collect();
    advice.dedup();
    advice.push(then.into());
    Check::VitalSigns.refuse(format!("{when}, {}", describe(faults)), text::joined(advice, "; "))
}
