//! Secrets in files, which SIGHUP reads again.

use rustix::process::Signal;

use crate::support::hub::Hub;
use crate::support::*;

/// Sends SIGHUP to all of the home's processes, as `pkill` would, and waits until the server has acted on it.
fn hang_up(home: &Home, server: &Daemon) {
    let reloads = || server.log().matches("read the secrets' files again").count();
    let before = reloads();
    for process in home.processes() {
        signal(process.parse().unwrap(), Signal::HUP);
    }
    until(reloads, |count| *count > before);
}

#[test]
fn sighup_swaps_the_key_and_ends_no_reply_and_a_broken_file_changes_nothing() {
    let home = Home::with_parrot("target: {sequence_length: 65536}").set("ENGINERY_API_KEY_FILE", "key");
    home.build().ok();
    for arguments in [&["run"][..], &["serve", "out"]] {
        until(|| home.processes(), Vec::is_empty);
        home.write("key", "first-sesame\n");
        let server = Daemon::start(&home, arguments);
        if arguments == ["run"] {
            server.ready("tiny");
        }
        let mut stream =
            server.with_key("first-sesame").stream_completion("a", json!({ "max_tokens": 4000 }));
        stream.next().unwrap();
        home.write("key", "\u{feff}second-sesame\r\n");
        hang_up(&home, &server);
        assert!(stream.ends_whole());
        server.with_key("first-sesame").chat("tiny").refused(401, &[]);
        assert_eq!(server.with_key("second-sesame").chat("tiny").said(), "HI!");

        for (broken, cause) in [("", "no usable secret"), ("third-sesame,fourth-sesame", "not a list")] {
            home.write("key", broken);
            hang_up(&home, &server);
            assert_has(server.log(), &[cause, "the earlier value stays in use"]);
            assert_eq!(server.with_key("second-sesame").chat("tiny").said(), "HI!");
            server.chat("tiny").refused(401, &[]);
        }
    }
    home.assert_keeps_secret(&["sesame"]);
}

#[test]
fn sighup_swaps_the_hub_s_token_and_the_address_of_notifications() {
    let (hub, receiver) = (Hub::with(&parrot::new()), Receiver::new());
    hub.contents().token = Some("hf_new".into());
    let home = Home::using(&hub).set("HF_TOKEN_FILE", "token").set("ENGINERY_SLACK_URL_FILE", "slack");
    home.write("token", "hf_old");
    home.write("slack", format!("{}/old", receiver.url));
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["HF_TOKEN"]);
    receiver.takes(1, "/old");

    home.write("token", "hf_new");
    home.write("slack", format!("{}/new", receiver.url));
    until(|| daemon.children(), Vec::is_empty);
    hang_up(&home, &daemon);
    daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
    assert_has(&receiver.takes(1, "/new")[0].raw, &["released"]);

    home.write("slack", format!("{0}/one {0}/two", receiver.url));
    hang_up(&home, &daemon);
    assert_has(daemon.log(), &["another number of addresses", "restart"]);
}

#[test]
fn a_list_of_keys_is_refused_at_the_start() {
    for variable in ["ENGINERY_API_KEY", "ENGINERY_ADMIN_KEY"] {
        for list in ["sesame,other", "sesame other"] {
            let home = Home::new().set(variable, list);
            let ran =
                home.run(&["run", "--listen", "127.0.0.1:0"]).fails(2, &[variable, "one key, not a list"]);
            assert!(!ran.err.contains("sesame"));
        }
    }
}
