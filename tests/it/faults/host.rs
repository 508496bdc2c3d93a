//! A disk that fills up or turns read-only, and a clock that jumps. The daemon recovers without a restart.

use std::sync::atomic::{AtomicI64, Ordering};

use libc::{ENOSPC, EROFS};
use rustix::process::Signal;

use super::*;
use crate::support::hub::Fault;

/// A daemon whose job goes from one commit to the next, each with weights that it has not met.
struct Upgrades<'a> {
    hub: &'a Hub,
    home: &'a Home,
    shim: &'a Shim,
    daemon: Daemon<'a>,
    round: usize,
}

impl Upgrades<'_> {
    fn run<T>(work: impl FnOnce(&mut Upgrades) -> T) -> T {
        let (hub, home) = released();
        let (home, shim) = Shim::around(home);
        let daemon = home.daemon();
        daemon.ready("tiny");
        work(&mut Upgrades { hub: &hub, home: &home, shim: &shim, daemon, round: 0 })
    }

    /// Returns how many writes it took to be served, and whether any failed.
    fn next(&mut self, fault: Option<(i64, i32)>) -> (i64, bool) {
        self.round += 1;
        let Self { hub, home, shim, daemon, round } = &*self;
        let greeting = ["JO!", "PQ!"][round % 2];
        let mut model = parrot::saying(greeting);
        model.tensor("model.layers.0.mlp.up_proj.weight")[0] = *round as f32 / 1000.0;
        let (commit, before) = (hub.push("acme/tiny", "main", model.files()), shim.writes());
        let (writes, error) = fault.unwrap_or_default();
        shim.fail_after(writes, error);
        let answer = daemon.hub_push("acme/tiny", "refs/heads/main", &commit).status;
        until(|| shim.failures() > 0 || daemon.status("tiny")["revision"] == commit, |is_over| *is_over);
        // The fault lasts through a whole reading of the specs, so that more than its first write meets it.
        daemon.look();
        assert!(daemon.chat("tiny").said().ends_with('!'), "{fault:?}");
        let taken = (shim.writes() - before, shim.failures() > 0);
        shim.heal();
        // Only a webhook that was refused is sent again.
        if answer != 200 {
            assert_eq!(answer, 503);
            daemon.hub_push("acme/tiny", "refs/heads/main", &commit).ok();
        }
        daemon.sees("tiny", |job| job["revision"] == commit);
        assert_settles(home, daemon, &commit, greeting);
        taken
    }
}

/// The fault starts at every `stride`th write of an upgrade, which a clean one counts.
fn fail_writes(error: i32, stride: i64, daemons: usize) {
    let (writes, _) = Upgrades::run(|upgrades| upgrades.next(None));
    let (next, met) = (AtomicI64::new(0), AtomicI64::new(0));
    let work = |upgrades: &mut Upgrades| {
        while let Some(at) = Some(next.fetch_add(stride, Ordering::SeqCst)).filter(|at| *at < writes) {
            met.fetch_add(upgrades.next(Some((at, error))).1.into(), Ordering::SeqCst);
        }
    };
    // Most of the time is backoff.
    std::thread::scope(|scope| (0..daemons).for_each(|_| _ = scope.spawn(|| Upgrades::run(work))));
    let met = met.into_inner();
    println!("an upgrade has {writes} writes; {met} faults were met");
    assert!(writes > 100 && met * stride > writes * 3 / 4);
}

#[test]
fn a_disk_that_fills_up_or_turns_read_only_during_an_upgrade_is_waited_out() {
    fail_writes(ENOSPC, 41, 4);
    fail_writes(EROFS, 89, 4);
}

#[test]
#[ignore = "slow"]
fn the_disk_may_fail_at_each_write() {
    fail_writes(ENOSPC, 1, 8);
    fail_writes(EROFS, 7, 8);
}

#[test]
fn a_read_only_state_folder_keeps_its_release_served_and_starts_no_daemon() {
    let (hub, home) = released();
    let (home, shim) = Shim::around(home);
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    shim.fail_after(-1, EROFS);
    signal(replica, Signal::KILL);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    drop(daemon);
    home.run(&["run", "--listen", "127.0.0.1:0"])
        .fails(1, &["Read-only file system", "mount it for writing"]);
    shim.heal();
    let commit = push(&hub, &home.daemon(), "JO!", 0);
    assert_converges(&home, &commit, "JO!");
}

#[test]
fn a_clock_that_jumps_holds_up_no_look_retry_or_restart() {
    const YEAR: i64 = 365 * 86_400;
    let (hub, home) = released();
    let (home, shim) = Shim::around(home);
    home.write("jobs/tiny.yaml", format!("model: {{hub: acme/tiny, follow: 1s}}\n{GATE}"));
    let daemon = home.daemon();
    for (greeting, [before, after]) in [("JO!", [YEAR, 0]), ("PQ!", [-YEAR, 600]), ("RS!", [0, -1200])] {
        shim.set_clock(before);
        signal(daemon.ready("tiny")["replica"].as_u64().unwrap(), Signal::KILL);
        hub.contents().faults.extend([Fault::FlipByte, Fault::FlipByte]);
        let commit = hub.push("acme/tiny", "main", parrot::saying(greeting).files());
        daemon.sees("tiny", |job| job["build"]["retry_at"].is_string());
        shim.set_clock(after);
        daemon.sees("tiny", |job| job["revision"] == commit);
        assert_settles(&home, &daemon, &commit, greeting);
    }
}
