//! How an update changes the power state of a domain, a network or a pool.

use property_schema::{ChangeImpact, InputDiff, PropertyObject};

use super::resource::ResourceUpdate;
use crate::xml::Element;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    StayStopped,
    Start,
    StayRunning,
    Restart,
    Stop,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PowerState {
    Running,
    Stopped,
    /// An interrupted run has stopped it for a restart.
    StartPending,
}

impl PowerState {
    pub fn new(is_running: bool, is_start_pending: bool) -> Self {
        match (is_running, is_start_pending) {
            (true, _) => Self::Running,
            (false, true) => Self::StartPending,
            (false, false) => Self::Stopped,
        }
    }

    /// `new_running` is the input `running`, if the update changes it.
    pub fn choose_transition(self, new_running: Option<bool>, needs_restart: bool) -> Transition {
        match (self, new_running.unwrap_or(self != Self::Stopped)) {
            (Self::Running, true) if needs_restart => Transition::Restart,
            (Self::Running, true) => Transition::StayRunning,
            (Self::Running, false) => Transition::Stop,
            (_, true) => Transition::Start,
            (_, false) => Transition::StayStopped,
        }
    }
}

/// Networks and pools have no marker for a pending start. A start is pending if `stored_running` is true and the state
/// lacks a change that requires a restart, while the `persistent` definition already equals `edited`.
pub fn infer_pending_start<R: PropertyObject>(
    update: &ResourceUpdate<R>,
    stored_running: Option<bool>,
    persistent: &Element,
    edited: &Element,
) -> bool {
    // `update.diff` has already been reclassified for a stopped object.
    let declared_diff = InputDiff::from_inputs(R::SCHEMA, &update.diff.from, &update.diff.to, &update.current.to_map());
    let needs_restart = declared_diff.changes.iter().any(|change| change.impact >= ChangeImpact::Restart);
    stored_running == Some(true) && needs_restart && edited.is_equivalent(persistent)
}

#[cfg(test)]
mod tests {
    use Transition::*;

    use super::*;

    #[test]
    fn changed_running_input_overrides_a_restart_and_a_pending_start() {
        let list_transitions = |state: PowerState, needs_restart| {
            [None, Some(true), Some(false)].map(|running| state.choose_transition(running, needs_restart))
        };
        assert_eq!(list_transitions(PowerState::Running, false), [StayRunning, StayRunning, Stop]);
        assert_eq!(list_transitions(PowerState::Running, true), [Restart, Restart, Stop]);
        assert_eq!(list_transitions(PowerState::Stopped, true), [StayStopped, Start, StayStopped]);
        assert_eq!(list_transitions(PowerState::StartPending, true), [Start, Start, StayStopped]);
    }
}
