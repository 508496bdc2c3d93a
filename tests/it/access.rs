//! Keys, Host and Origin.

use reqwest::Method;

use crate::support::*;

const REBUILD: &str = "/api/v1/jobs/tiny/rebuild";

fn with_keys(keys: &[(&str, &str)]) -> Home {
    keys.iter().fold(Home::with_parrot(""), |home, (variable, key)| home.set(variable, key))
}

/// The statuses of a health check, a query, a chat and a change.
fn statuses(web: &Web) -> [u16; 4] {
    [web.get("/healthz"), web.get("/api/v1/jobs"), web.chat("tiny"), web.post(REBUILD, json!({}))]
        .map(|reply| reply.status)
}

#[test]
fn on_loopback_no_key_is_needed_until_one_is_set() {
    for (variable, without_key, with_key) in [
        ("UNRELATED", [200, 200, 200, 200], [200, 200, 200, 200]),
        ("ENGINERY_API_KEY", [200, 401, 401, 401], [200, 200, 200, 200]),
        ("ENGINERY_ADMIN_KEY", [200, 200, 200, 401], [200, 200, 200, 200]),
        // A tunnel looks like loopback.
        ("ENGINERY_WEBHOOK_SECRET", [200, 200, 200, 401], [200, 200, 200, 401]),
    ] {
        let home = with_keys(&[(variable, "sesame")]);
        let daemon = home.daemon();
        daemon.ready("tiny");
        assert_eq!(
            [statuses(&daemon), statuses(&daemon.with_key("sesame"))],
            [without_key, with_key],
            "{variable}"
        );
    }
}

#[test]
fn off_loopback_all_but_health_needs_a_key_and_changes_the_admin_key() {
    let everywhere = ["run", "--listen", "0.0.0.0:0"];
    Home::new().run(&everywhere).fails(2, &["no key is set", "ENGINERY_API_KEY"]);

    let home = with_keys(&[("ENGINERY_API_KEY", "user-secret"), ("ENGINERY_ADMIN_KEY_FILE", "key")]);
    home.write("key", "admin-secret\n");
    let daemon = Daemon::start(&home, &everywhere);
    daemon.ready("tiny");
    assert_eq!(statuses(&daemon), [200, 401, 401, 401]);
    assert_eq!(statuses(&daemon.with_key("user-secre")), [200, 401, 401, 401]);
    assert_eq!(statuses(&daemon.with_key("user-secret")), [200, 200, 200, 403]);
    assert_eq!(statuses(&daemon.with("x-api-key", "admin-secret")), [200; 4]);
    assert!(!daemon.log().contains("-secret"));
}

#[test]
fn another_site_cannot_use_the_daemon_through_a_browser() {
    let home = Home::with_parrot("");
    let allowed = ["run", "--allow-host", "llm.example", "--allow-origin", "https://chat.example"];
    let daemon = Daemon::start(&home, &allowed);
    daemon.ready("tiny");
    for (header, value) in
        [("host", "rebound.example"), ("origin", "https://other.example"), ("origin", "null")]
    {
        assert_eq!(statuses(&daemon.with(header, value)), [200, 403, 403, 403], "{value}");
    }
    for (header, value) in [("host", "localhost:1"), ("host", "LLM.example"), ("origin", &daemon.url)] {
        assert_eq!(daemon.with(header, value).chat("tiny").said(), "HI!");
    }
    let page = daemon.with("origin", "https://chat.example");
    for reply in [page.send(Method::OPTIONS, "/v1/chat/completions", ""), page.chat("tiny")] {
        assert!(reply.status < 300 && reply.headers["access-control-allow-origin"] == "https://chat.example");
    }
}

#[test]
fn a_lone_engine_has_the_same_guard() {
    let home = with_keys(&[("ENGINERY_API_KEY", "sesame")]);
    home.build().ok();
    let server = Daemon::start(&home, &["serve", "out"]);
    server.chat("tiny").refused(401, &["API key"]);
    server.with_key("sesame").with("host", "rebound.example").chat("tiny").refused(403, &["Host"]);
    assert_eq!(server.with_key("sesame").chat("tiny").said(), "HI!");
}
