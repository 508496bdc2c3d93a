//! Engines that are damaged, replicas that hang, and a Hub that stalls or lies.

use std::fs;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use super::*;
use crate::support::hub::Fault;

#[test]
fn a_damaged_engine_is_found_and_built_again_and_never_served() {
    let home = Home::with_parrot("");
    let release = home.daemon().ready("tiny")["release"].take();
    let path = |name: &str| home.path(&format!("state/engines/{}/{name}", text(&release)));
    let damage = |name: &str, how: &str| {
        let file = fs::File::options().read(true).write(true).open(path(name)).unwrap();
        let (middle, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
        match how {
            "flip" => {
                file.read_exact_at(&mut byte, middle).and_then(|()| file.write_all_at(&[byte[0] ^ 1], middle))
            }
            "zero" => file.write_all_at(&vec![0; middle as usize], middle),
            _ => file.set_len(middle),
        }
        .unwrap();
    };
    // A flipped bit seldom changes the reply, so the file must be whole by the first one.
    let is_mended = |daemon: &Daemon, name: &str, whole: &[u8]| {
        let reply = until(|| daemon.try_chat("tiny").unwrap(), |(status, _)| *status != 503);
        assert!(fs::read(path(name)).unwrap() == whole, "{name}");
        assert_eq!((reply.0, &reply.1["choices"][0]["message"]["content"]), (200, &json!("HI!")));
        assert_eq!(daemon.ready("tiny")["release"], release);
    };
    for (name, how) in
        [("model.gguf", "flip"), ("model.gguf", "cut"), ("tokenizer.json", "flip"), ("manifest.json", "cut")]
    {
        let whole = fs::read(path(name)).unwrap();
        damage(name, how);
        is_mended(&home.daemon(), name, &whole);
    }
    // Under a replica that has the file mapped.
    for how in ["zero", "cut"] {
        let daemon = home.daemon();
        daemon.ready("tiny");
        let whole = fs::read(path("model.gguf")).unwrap();
        damage("model.gguf", how);
        is_mended(&daemon, "model.gguf", &whole);
    }
}

#[test]
#[ignore = "slow"]
fn a_hung_replica_is_killed_and_its_request_goes_to_the_next() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    signal(replica, Signal::STOP);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert!(!is_alive(replica) && daemon.log().contains("has not answered for 90 seconds"));
}

#[test]
#[ignore = "slow"]
fn a_hung_rank_ends_its_replica_and_the_request_goes_to_the_next() {
    let spec = "quantization: float16\ntarget: {sequence_length: 128}\nparallelism: {pipeline: 2}";
    let case = Case::new("wide/tied", spec);
    let daemon = case.home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    let ask = |web: &Web| web.complete("a", json!({ "temperature": 0, "max_tokens": 8 })).said();
    let (before, ranks) = (ask(&daemon), children_of(replica));
    signal(ranks[0], Signal::STOP);
    assert_eq!(ask(&Web::patient(&daemon.url)), before);
    assert_has(daemon.log(), &["one step of the engine has not ended"]);
    until(|| ranks.iter().filter(|rank| is_alive(**rank)).count(), |count| *count == 0);
}

#[test]
fn a_hub_that_stalls_or_lies_delays_a_release_and_no_more() {
    let (hub, home) = released();
    let home = home.set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    let daemon = home.daemon();
    let faults = [
        ("BC!", vec![Fault::Stall]),
        ("DG!", vec![Fault::FlipByte]),
        ("JO!", vec![Fault::Stall, Fault::FlipByte]),
        ("LM!", vec![Fault::Stall, Fault::IgnoreRange]),
        ("PQ!", vec![Fault::Status(200, &[])]),
        ("RS!", vec![Fault::Status(503, &[]); 4]),
        ("UV!", vec![Fault::Status(429, &[("retry-after", "1")])]),
    ];
    for (greeting, faults) in faults {
        hub.contents().faults.extend(faults);
        assert_settles(&home, &daemon, &push(&hub, &daemon, greeting, 0), greeting);
        assert!(hub.contents().faults.is_empty(), "{greeting}");
    }
}
