//! A step that a driver does not let go of.

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::*;
use crate::control::{CARD, add_card, run_with, start_on_the_tree};

#[test]
fn card_stays_out_of_use_while_a_write_is_stuck_in_the_kernel_and_the_node_goes_on() {
    on(V2, |rig| {
        let reset = add_card(rig).path(CARD).join("reset");
        // Opening a pipe waits for a reader.
        fs::remove_file(&reset).unwrap();
        mknodat(CWD, &reset, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        start_on_the_tree(rig.configure("plugins.pcie.limits.step-ms = 5000"));
        rig.hostler("reset card0 --no-wait").succeeded();
        let writer = until("the write has begun", || workers(rig, "control-worker").pop());
        let Some(freezer) = Freezer::hold(writer) else { return };

        waits_for(rig, "stuck in the kernel");
        rig.hostler("maintenance begin").succeeded();
        rig.hostler("maintenance end").succeeded();
        assert_eq!(rig.status().devices[0].state, Some(DeviceState::Resetting));
        drop(freezer);
        assert!(reaches(rig, ResetStage::Failed).error.unwrap().contains("did not answer"));
        rig.hostler("run --device card0 -- true").succeeded();
    });
}

#[test]
fn card_stays_out_of_use_while_a_write_of_its_preparation_is_stuck() {
    on(V2, |rig| {
        let reset = add_card(rig).path(CARD).join("reset");
        fs::remove_file(&reset).unwrap();
        mknodat(CWD, &reset, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        start_on_the_tree(rig.configure("plugins.meddler.limits.step-ms = 5000"));
        let rig = &*rig;
        std::thread::scope(|scope| {
            let first = scope.spawn(|| run_with(rig, "write card0 reset 1"));
            let writer = until("the write has begun", || workers(rig, "control-worker").pop());
            let Some(freezer) = Freezer::hold(writer) else { return };
            first.join().unwrap().failed(125, "did not answer");
            let next = rig.submit("--device card0");
            next.await_stderr("stuck in the kernel");
            drop(freezer);
            next.started();
        });
    });
}
