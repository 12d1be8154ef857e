//! A restart of fake steps, failed, cancelled and disconnected at each of them.

use std::cell::RefCell;

use anyhow::ensure;

use super::*;

#[derive(Default)]
struct FakeHost {
    events: RefCell<Vec<&'static str>>,
    failing_events: Vec<&'static str>,
    cancelled_after: Option<&'static str>,
    loses_connection: bool,
}

impl FakeHost {
    fn record_event(&self, name: &'static str) -> Result<()> {
        self.events.borrow_mut().push(name);
        ensure!(!self.failing_events.contains(&name), "{name} failed");
        Ok(())
    }

    /// The events, and the error or `ok`.
    fn run_restart(&self) -> (String, String) {
        let create_action = |name| move |_: &mut ()| self.record_event(name);
        let mut plan = UpdatePlan::default();
        plan.add_revertible_step("mark", create_action("mark"), create_action("unmark"));
        plan.add_revertible_step("define", create_action("define"), create_action("redefine"));
        plan.add_commit();
        plan.add_replanning_step("live", move |()| {
            let mut restart = UpdatePlan::default();
            restart.add_step("stop", create_action("stop"));
            restart.add_restart_step("start", create_action("start"), create_action("restore"));
            restart.add_step("wait", create_action("wait"));
            self.record_event("live").map(|()| Some(restart))
        });
        plan.add_step("replaced", create_action("replaced"));
        let result = plan.with_state(()).execute_steps(self);
        (self.events.borrow().join(" "), result.map_or_else(|error| format!("{error:#}"), |()| "ok".to_owned()))
    }
}

impl ExecutionContext for FakeHost {
    fn check_cancellation(&self) -> Result<()> {
        ensure!(!self.cancelled_after.is_some_and(|name| self.events.borrow().contains(&name)), "cancelled");
        Ok(())
    }

    fn record_partial_state(&self) {
        self.events.borrow_mut().push("RECORD");
    }

    fn clear_partial_state(&self) {
        self.events.borrow_mut().push("CLEAR");
    }

    fn was_connection_lost(&self) -> bool {
        self.loses_connection
    }

    fn get_kind(&self) -> &'static str {
        "domain"
    }
}

const ALL_EVENTS: &str = "mark define RECORD live stop start wait";

#[test]
fn failure_of_each_step_is_rolled_back_or_recorded() {
    let cases = [
        ("none", ALL_EVENTS, "ok"),
        ("mark", "mark CLEAR", "mark failed"),
        ("define", "mark define unmark CLEAR", "define failed"),
        ("live", "mark define RECORD live", "live failed"),
        ("stop", "mark define RECORD live stop", "stop failed"),
        (
            "start",
            "mark define RECORD live stop start restore redefine unmark CLEAR",
            "the domain runs with its earlier definition again: start failed",
        ),
        ("wait", ALL_EVENTS, "wait failed"),
    ];
    for (name, events, expected) in cases {
        let host = FakeHost { failing_events: vec![name], ..FakeHost::default() };
        assert_eq!(host.run_restart(), (events.to_owned(), expected.to_owned()));
    }
}

#[test]
fn lost_connection_reverts_nothing() {
    for name in ["mark", "define", "live", "stop", "start", "wait"] {
        let host = FakeHost { failing_events: vec![name], loses_connection: true, ..FakeHost::default() };
        let events = &ALL_EVENTS[..ALL_EVENTS.find(name).unwrap() + name.len()];
        assert_eq!(host.run_restart(), (events.to_owned(), format!("{name} failed")));
    }
}

#[test]
fn failed_rollback_keeps_the_partial_state_and_reports_both_errors() {
    for (name, last_events) in [("restore", "start restore"), ("redefine", "restore redefine unmark")] {
        let (events, error) = FakeHost { failing_events: vec!["start", name], ..FakeHost::default() }.run_restart();
        assert!(events.ends_with(last_events), "{events}");
        assert_eq!(error, format!("start failed. The rollback failed too: {name} failed"));
    }
}

#[test]
fn cancellation_takes_effect_only_before_the_commit() {
    let run_cancelled_after = |name| FakeHost { cancelled_after: Some(name), ..FakeHost::default() }.run_restart();
    assert_eq!(run_cancelled_after("mark"), ("mark unmark CLEAR".to_owned(), "cancelled".to_owned()));
    for name in ["define", "live", "stop", "start"] {
        assert_eq!(run_cancelled_after(name), (ALL_EVENTS.to_owned(), "ok".to_owned()));
    }
}

#[test]
fn cancellation_does_not_interrupt_steps_that_cannot_be_reverted() {
    let host = FakeHost { cancelled_after: Some("define"), ..FakeHost::default() };
    let run_restart = || {
        let mut plan = UpdatePlan::default();
        plan.add_step("define", |()| host.record_event("define"));
        plan.add_restart_step("stop", |()| host.record_event("stop"), |()| host.record_event("restore"));
        plan.add_commit();
        plan.with_state(()).execute_steps(&host)
    };
    run_restart().unwrap();
    assert_eq!(*host.events.borrow(), ["define", "stop", "RECORD"]);
    // The second run is cancelled before its first step.
    assert_eq!(run_restart().unwrap_err().to_string(), "cancelled");
}
