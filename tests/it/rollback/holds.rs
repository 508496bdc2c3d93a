//! A hold blocks bytes, whatever recipe or spec gives them.

use super::models::*;
use crate::support::*;

#[test]
fn a_hold_blocks_the_same_bytes_under_any_id_and_lets_other_bytes_through() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("a", ""));
    let blocked = release(&home, &daemon, "chat", spec("b", "quantization: float16"));
    daemon.cli(&["rollback", "chat"]).ok();

    let mut reformatted = adaptable("JO!");
    reformatted.config["transformers_version"] = "5.0.0".into();
    reformatted.save(home.path("copy"));
    let template = read_json(home.path("b/tokenizer_config.json"))["chat_template"].take();
    home.write("same.jinja", text(&template));
    save_adapter(&home, "lora", "K");
    let with_template = |file: &str| {
        format!("model: {{path: ../b, chat_template: ../{file}}}\n{GATE}\nquantization: float16")
    };
    for copy in [
        spec("b", "quantization: {weights: float16, embedding: float16}"),
        spec("copy", "quantization: float16"),
        spec("b", "quantization: float16\nserve: {adapters: {tuned: {path: ../lora}}}"),
        with_template("same.jinja"),
    ] {
        commit(&home, &[("chat", copy.clone())]);
        daemon.wait("chat").fails(1, &["a rollback", "enginery resume chat"]);
        assert_eq!(daemon.chat("chat").said(), "HI!", "{copy}");
        assert_eq!(daemon.status("chat")["barred"], json!([blocked]));
    }

    home.write("mended.jinja", format!("Be brief. {}", text(&template)));
    release(&home, &daemon, "chat", with_template("mended.jinja"));
    assert_eq!(daemon.chat("chat").said(), "JO!");
}

#[test]
fn a_rollback_passes_over_releases_of_the_same_bytes() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("a", ""));
    let twin = release(&home, &daemon, "chat", spec("b", "quantization: float16"));
    release(&home, &daemon, "chat", spec("b", "quantization: {weights: float16, embedding: float16}"));
    daemon.cli(&["rollback", "chat", &twin]).fails(1, &["is the release already"]);
    daemon.cli(&["gc"]).ok();
    daemon.cli(&["rollback", "chat"]).ok();
    assert_eq!(daemon.chat("chat").said(), "HI!");
    let barred: Vec<Value> =
        history(&daemon, "chat").iter().map(|release| release["barred"].clone()).collect();
    assert_eq!(barred, [false, true, true, false]);
}

/// Makes the last release one of an earlier version, whose compiler wrote other bytes for the same checkpoint.
const BY_AN_EARLIER_COMPILER: &str = "
    UPDATE builds SET goal = 'earlier', report = json_set(report, '$.runtime', 'earlier'),
        content = json_set(content, '$.model', 'other', '$.files', 'other files')
    WHERE id = (SELECT max(id) FROM builds);
";

#[test]
fn a_model_that_an_upgrade_compiles_to_other_bytes_is_the_same_model_to_a_rollback_and_its_hold() {
    for is_held_before in [false, true] {
        let home = home();
        let daemon = home.daemon();
        let first = release(&home, &daemon, "chat", spec("a", ""));
        release(&home, &daemon, "chat", spec("b", "quantization: float16"));
        daemon.cli(&["suspend", "chat"]).ok();
        drop(daemon);
        home.sql(BY_AN_EARLIER_COMPILER);
        let daemon = home.daemon();
        if !is_held_before {
            daemon.cli(&["resume", "chat"]).ok();
            daemon.ready("chat");
            daemon.cli(&["gc"]).ok();
        }
        daemon.cli(&["rollback", "chat"]).ok();
        home.sql("UPDATE jobs SET suspended = 0");
        commit(&home, &[("chat", spec("b", "quantization: {weights: float16, embedding: float16}"))]);
        daemon.wait("chat").fails(1, &["a rollback holds", &format!("the release stays {first}")]);
        assert_eq!(daemon.chat("chat").said(), "HI!");
    }
}

#[test]
fn a_retrained_adapter_is_rolled_back_to_the_earlier_one_which_gc_keeps() {
    let home = home();
    let daemon = home.daemon();
    let with = |adapters: &str| spec("b", &format!("serve: {{adapters: {{{adapters}}}}}"));
    let replies = || ["chat", "chat:tuned"].map(|model| daemon.chat(model).said());
    release(&home, &daemon, "chat", spec("a", ""));
    save_adapter(&home, "lora", "END.");
    let engine = release(&home, &daemon, "chat", with("tuned: {path: ../lora}"));
    save_adapter(&home, "lora", "K");
    daemon.ready("chat");
    assert_eq!(replies(), ["JO!", "K"]);
    let retrained = history(&daemon, "chat")[0]["adapters"]["tuned"].clone();

    daemon.cli(&["gc"]).ok();
    let held = daemon.cli(&["rollback", "chat", "--json"]).json();
    assert_eq!((text(&held["release"]), &held["barred"]), (&*engine, &json!([retrained])));
    assert_eq!(replies(), ["JO!", "END."]);

    // Neither another place, another name, another engine, a further training nor a merge lets it through.
    save_adapter(&home, "moved", "K");
    save_adapter(&home, "lora", "F");
    for held in [
        with("tuned: {path: ../moved}"),
        with("other: {path: ../moved}"),
        spec("c", "serve: {adapters: {tuned: {path: ../moved}}}"),
        with("tuned: {path: ../lora}"),
        "model: {path: ../b, lora: [{path: ../moved}]}\nvalidate: {tokens: 32, skip: [speed]}".into(),
    ] {
        commit(&home, &[("chat", held)]);
        daemon.wait("chat").fails(1, &["a rollback"]);
        assert_eq!(replies(), ["JO!", "END."]);
    }
    save_adapter(&home, "mended", "F");
    release(&home, &daemon, "chat", with("tuned: {path: ../mended}"));
    assert_eq!(replies(), ["JO!", "F"]);

    // An adapter that was only taken away comes back too, and stays.
    release(&home, &daemon, "chat", spec("b", ""));
    daemon.cli(&["rollback", "chat"]).ok();
    daemon.wait("chat").fails(1, &["earlier adapters"]);
    assert_eq!(replies(), ["JO!", "F"]);
}

#[test]
fn gc_keeps_every_download_of_the_spec_and_of_the_release_and_the_target_s_draft() {
    let hub = hub::Hub::with(&adaptable("HI!"));
    let mut reference = adaptable("HI!");
    reference.tensor("model.layers.0.mlp.up_proj.weight")[300] = 0.5;
    hub.push("acme/reference", "main", reference.files());
    hub.push("acme/draft", "main", parrot::saying("DG!").files());
    hub.push("acme/adapter", "main", adapter("K"));
    hub.push("acme/merged", "main", adapter("END."));
    hub.push("acme/next", "main", parrot::saying("JO!").files());
    let home = Home::using(&hub);
    let daemon = home.daemon();
    let removed = || {
        let found = daemon.cli(&["gc", "--json"]).json();
        let items = list(&found["removed"]).iter().filter(|item| item["kind"] != "cache");
        let mut names: Vec<String> = items.map(|item| text(&item["name"]).into()).collect();
        names.sort();
        names
    };
    let merged = "model: {hub: acme/tiny, lora: [{hub: acme/merged}]}\nvalidate: {tokens: 32, skip: [speed]}";
    let full = "model: acme/tiny\nvalidate: {tokens: 32, skip: [speed], reference: {hub: acme/reference}}\n\
                serve: {draft: {hub: acme/draft}, adapters: {tuned: {hub: acme/adapter}}}";
    commit(&home, &[("chat", full.into()), ("merged", merged.into())]);
    daemon.ready("chat");
    daemon.ready("merged");
    assert_eq!(removed(), [""; 0]);

    commit(&home, &[("chat", format!("model: acme/next\n{GATE}")), ("merged", merged.into())]);
    daemon.ready("chat");
    daemon.cli(&["rollback", "chat"]).ok();
    assert_eq!(removed(), [""; 0]);

    // A rollback target is served from its own folders.
    daemon.cli(&["resume", "chat"]).ok();
    daemon.ready("chat");
    let downloads = ["adapter/adapter_model", "draft/model", "reference/model"];
    assert_eq!(removed(), downloads.map(|file| format!("acme/{file}.safetensors")));
    daemon.cli(&["rollback", "chat"]).ok();
    assert_eq!(["chat", "chat:tuned"].map(|model| daemon.chat(model).said()), ["HI!", "K"]);
}
