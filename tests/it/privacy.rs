//! Other users of the host can read nothing that Enginery stores, and reach nothing that it starts.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;
use crate::tools::with_vllm;

const SPLIT: &str = "parallelism: {pipeline: 2}\nvalidate: {tokens: 64, skip: [generation, top1, speed]}";
const VLLM: &str = "target: {runtime: vllm, hardware: cpu, sequence_length: 512}\nvalidate: {tokens: 64}";

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// The names of the files with content that another user could read, from this folder down.
fn readable_by_others(folder: &Path) -> Vec<String> {
    let is_open =
        |entry: &walkdir::DirEntry| entry.metadata().is_ok_and(|own| own.permissions().mode() & 0o077 != 0);
    let open = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_open).flatten();
    open.filter(|entry| entry.file_type().is_file())
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| !["daemon.lock", "ballast"].contains(&name.as_str()))
        .collect()
}

/// As version 0.1.0 left it under the usual umask.
fn open_to_all(folder: &Path) {
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten() {
        set_mode(entry.path(), if entry.file_type().is_dir() { 0o755 } else { 0o644 });
    }
}

#[test]
fn a_state_folder_its_backup_and_a_new_store_are_private_and_an_open_one_is_closed() {
    let home = Home::with_parrot("").set("ENGINERY_STORE", "store");
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.cli(&["pin", "tiny"]).ok();
    home.run(&["backup", "copy"]).ok();
    drop(daemon);
    for folder in ["state", "copy", "store"] {
        assert_eq!(mode(&home.path(folder)), 0o700, "{folder}");
    }
    for folder in ["state", "copy"] {
        assert_eq!(mode(&home.path(folder).join("enginery.db")), 0o600, "{folder}");
        open_to_all(&home.path(folder));
        assert!(readable_by_others(&home.path(folder)).contains(&"model.gguf".into()));
        let daemon = Daemon::start(&home, &["run", "--state", folder]);
        daemon.ready("tiny");
        assert_eq!(readable_by_others(&home.path(folder)), [""; 0], "{folder}");
    }
}

#[test]
fn a_state_folder_with_other_uses_keeps_its_mode_and_still_shows_nothing() {
    let home = Home::with_parrot("");
    home.write("state/notes.txt", "Not Enginery's.");
    open_to_all(&home.path("state"));
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(mode(&home.path("state")), 0o755);
    assert_eq!(readable_by_others(&home.path("state")), ["notes.txt"]);
}

#[test]
fn the_output_of_a_build_is_as_private_as_its_checkpoint() {
    let home = Home::with_parrot("");
    for (folder_mode, weights_mode, is_open) in
        [(0o700, 0o644, false), (0o755, 0o600, false), (0o755, 0o644, true)]
    {
        open_to_all(&home.path("model"));
        set_mode(&home.path("model"), folder_mode);
        set_mode(&home.path("model/model.safetensors"), weights_mode);
        let engine = home.build().json()["engine"].take();
        let stored = mode(&home.path(&format!("state/engines/{}/model.gguf", text(&engine))));
        assert_eq!(mode(&home.path("out/model.gguf")), if is_open { stored } else { 0o600 });
    }
    assert_eq!(readable_by_others(&home.path("state")), [""; 0]);
}

/// The inodes of the listening TCP sockets in the network of this process.
fn listeners_in_network_of(process: &str) -> BTreeSet<String> {
    const LISTEN: &str = "0A";
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/{process}/net/{name}")).unwrap_or_default());
    let rows =
        tables.iter().flat_map(|table| table.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == LISTEN).map(|row| format!("socket:[{}]", row[9])).collect()
}

fn open_files_of(process: &str) -> BTreeSet<String> {
    let target = |descriptor| fs::read_link(format!("/proc/{process}/fd/{descriptor}")).unwrap_or_default();
    let descriptors = names(format!("/proc/{process}/fd")).into_iter();
    descriptors.map(|descriptor| target(descriptor).to_string_lossy().into_owned()).collect()
}

/// How many ports the home's processes listen on: in the host's network, and in all networks.
fn ports(home: &Home) -> (usize, usize) {
    let (mut on_host, mut all) = (BTreeSet::new(), BTreeSet::new());
    let hosts = listeners_in_network_of("self");
    // Other tests run ranks in this process, and every child inherits the sockets that ggml opens for those.
    let inherited = open_files_of("self");
    for process in home.processes() {
        let own = listeners_in_network_of(&process);
        for target in &open_files_of(&process) - &inherited {
            if hosts.contains(&target) {
                on_host.insert(target.clone());
            }
            if hosts.contains(&target) || own.contains(&target) {
                all.insert(target);
            }
        }
    }
    (on_host.len(), all.len())
}

/// Builds the job, and returns the most ports that it had at once, as [`ports`] counts them.
fn ports_of_a_build(home: &Home, mut build: Command) -> (usize, usize) {
    std::thread::scope(|scope| {
        let build = scope.spawn(move || Ran::of(&mut build, "").ok());
        let mut most = (0, 0);
        while !build.is_finished() {
            let (on_host, all) = ports(home);
            most = (most.0.max(on_host), most.1.max(all));
        }
        build.join().unwrap();
        most
    })
}

/// The command, run by `unshare` with these arguments.
fn unshared(command: &Command, arguments: &[&str]) -> Command {
    let mut wrapped = Command::new("unshare");
    wrapped.args(arguments).arg(command.get_program()).args(command.get_args());
    wrapped.current_dir(command.get_current_dir().map(PathBuf::from).unwrap()).env_clear();
    wrapped.envs(command.get_envs().map(|(name, value)| (name, value.unwrap())));
    wrapped
}

#[test]
fn ranks_listen_only_in_a_private_network_in_a_build_a_replica_and_a_server_alone() {
    let home = Home::with(&Tiny::llama(), SPLIT);
    let build = home.command(&["build", "jobs/tiny.yaml", "--out", "out"]);
    let without_privileges = unshared(&build, &["--user", "--map-user=1000", "--map-group=1000"]);
    assert_eq!(ports_of_a_build(&home, without_privileges), (0, 2));
    for arguments in [&["run"][..], &["serve", "out"]] {
        until(|| home.processes(), Vec::is_empty);
        let server = Daemon::start(&home, arguments);
        if arguments == ["run"] {
            server.ready("tiny");
        }
        server.complete("a", json!({ "max_tokens": 1 })).ok();
        // The one port of the host's is the server's own.
        until(|| ports(&home), |found| *found == (1, 3));
    }
}

#[test]
fn a_vendor_s_server_listens_only_in_a_private_network() {
    let home = Home::with_parrot(VLLM).set("ENGINERY_TOOLS_FILE", "config.yaml");
    with_vllm(&home, "0.11.0", "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert_eq!(ports(&home), (1, 2));
}

#[test]
fn a_host_without_network_namespaces_refuses_in_the_plan_what_would_need_one() {
    let home = Home::with(&Tiny::llama(), "").set("ENGINERY_TOOLS_FILE", "config.yaml");
    with_vllm(&home, "0.11.0", "");
    let plan = |spec: &str| {
        home.spec("tiny.yaml", spec);
        let forbid = r#"echo 0 >/proc/sys/user/max_net_namespaces && exec "$0" "$@""#;
        Ran::of(&mut unshared(&home.command(&["plan", "jobs"]), &["-Ur", "sh", "-c", forbid]), "")
    };
    for spec in [SPLIT, "target: {runtime: vllm}"] {
        plan(spec).fails(1, &["a network namespace of their own", "user namespaces"]);
    }
    for spec in ["", "target: {runtime: vllm}\nserve: false", "target: {runtime: tensorrt-llm}"] {
        plan(spec).ok();
    }
}
