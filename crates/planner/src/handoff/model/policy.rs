//! Every way in which a handoff to one machine differs from a handoff to several. In all else it is a group of one.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    OneMachine,
    SeveralMachines,
}

impl Policy {
    /// Every legacy control plane must run `retire --on-handoff`. Otherwise an unarmed one gets a warning, and the
    /// roster remembers those that have armed.
    pub fn requires_arming(self) -> bool {
        self == Self::SeveralMachines
    }

    /// The goal outlasts the command that stated it: later hooks cannot change it, and guardians carry it out.
    /// Otherwise it is that of the command that holds the machine's lock, and without one the handoff holds.
    pub fn shares_the_goal(self) -> bool {
        self == Self::SeveralMachines
    }

    /// A machine whose proof fails leaves, since it blocks the next. Otherwise it holds, for the operator to decide.
    pub fn withdraws_unproven_machines(self) -> bool {
        self == Self::SeveralMachines
    }

    /// `postkubeadm` may rely on the snapshot of `prekubeadm`, since no other machine has booted in between.
    pub fn reuses_the_first_snapshot(self) -> bool {
        self == Self::OneMachine
    }

    /// Each guardian publishes the progress for `open-gate`, and pauses its API server for the driver.
    pub fn has_helping_guardians(self) -> bool {
        self == Self::SeveralMachines
    }

    /// The result has format 2, which lists the machines. Format 1 names the only one.
    pub fn lists_machines(self) -> bool {
        self == Self::SeveralMachines
    }
}
