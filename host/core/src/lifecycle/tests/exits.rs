//! What a lease keeps of how its job's first process ended, and how that is worded.

use super::*;
use crate::{Ending, Exit};

fn sentence(node: &Node, id: LeaseId) -> String {
    node.world.stored[&id].ending().to_string()
}

#[test]
fn only_code_zero_reads_as_finished() {
    for (exit, expected) in [
        (Some(Exit::SUCCESS), "finished"),
        (Some(Exit::Code(3)), "exited with code 3"),
        (Some(Exit::Signal(11)), "was killed by signal 11 (SIGSEGV)"),
        (Some(Exit::Signal(31)), "was killed by signal 31 (SIGSYS)"),
        (Some(Exit::Signal(40)), "was killed by signal 40"),
        (None, "ended with an unknown exit status"),
    ] {
        let mut node = Node::new(0);
        let id = node.ask(JOB, 1);
        node.handle(Input::Exited(id, exit)).unwrap();
        assert_eq!(node.state_of(id), Some(LeaseState::Releasing));
        assert_eq!(sentence(&node, id), expected);
    }
}

#[test]
fn exit_of_a_client_that_never_became_the_command_is_not_the_jobs() {
    let mut node = Node::new(GPUS);
    for id in [node.ask(JOB, GPUS), node.ask(JOB, 1)] {
        node.handle(Input::Exited(id, Some(Exit::SUCCESS))).unwrap();
        assert_eq!(node.world.stored[&id].exit, None);
        assert_eq!(sentence(&node, id), "was abandoned before it started");
    }
}

#[test]
fn exit_during_a_teardown_keeps_the_outcome_and_outlasts_a_restart() {
    let mut node = Node::new(0);
    let id = node.ask(JOB, 1);
    node.end(id).unwrap();
    node.finish((id, Step::Notify));
    node.handle(Input::Exited(id, Some(Exit::Signal(15)))).unwrap();
    assert_eq!(node.steps(), [(id, Step::Terminate)]);
    node.restart();
    node.handle_all([None, Some(Exit::SUCCESS)].map(|exit| Input::Exited(id, exit))).unwrap();
    let Ending { outcome, exit_code, signal, .. } = node.state.ledger.get(id).unwrap().ending();
    assert_eq!((outcome, exit_code, signal), (Outcome::Released, None, Some(15)));
    assert_eq!(sentence(&node, id), "was released");
}
