//! Seeded sequences of edits, renames, rollbacks, restarts and `gc` against a real daemon. The oracle knows nothing of
//! ids or digests: it goes by what the parrots say.

use std::sync::RwLock;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::models::*;
use crate::support::*;

/// Each checkpoint's folder and its greeting. Two of them have the same weights.
const MODELS: [(&str, &str); 5] =
    [("a", "HI!"), ("b", "JO!"), ("copy", "JO!"), ("c", "PQ!"), ("refused", REFUSED)];
const ADAPTERS: [Option<&str>; 4] = [None, None, Some("END."), Some("K")];
/// Two recipes that give the same bytes.
const RECIPES: [&str; 2] = ["float16", "{weights: float16, embedding: float16}"];
/// Each with how often it comes.
const ACTS: [(&str, u32); 5] =
    [("edit", 6), ("rename", 2), ("rename and edit", 3), ("rollback", 6), ("resume", 1)];

/// The replies of the job's alias, and of its adapter.
#[derive(Debug, Clone, PartialEq)]
struct Replies {
    plain: String,
    adapted: Option<String>,
}

#[derive(Clone, Copy)]
struct Spec {
    model: (&'static str, &'static str),
    adapter: Option<&'static str>,
    recipe: &'static str,
}

struct Earlier {
    replies: Replies,
    may_be_collected: bool,
}

#[derive(Default)]
struct Oracle {
    /// The current release is last.
    releases: Vec<Earlier>,
    left: Vec<Replies>,
    /// No request may get one of these.
    blocked: Vec<String>,
}

/// What the client in the background shares with the test. It holds the lock for the time of a request.
struct Shared {
    /// `None` ends the client.
    daemon: Option<Web>,
    blocked: Vec<String>,
}

impl Spec {
    fn text(&self) -> String {
        let adapters = self.adapter.map(|reply| format!(", adapters: {{tuned: {{path: ../lora-{reply}}}}}"));
        let serve = format!("serve: {{aliases: [live]{}}}", adapters.unwrap_or_default());
        spec(self.model.0, &format!("quantization: {}\n{serve}", self.recipe))
    }

    fn replies(&self) -> Replies {
        Replies { plain: self.model.1.into(), adapted: self.adapter.map(String::from) }
    }

    fn edit(&mut self, random: &mut StdRng) {
        match random.random_range(0..4) {
            0 => self.adapter = *ADAPTERS.choose(random).unwrap(),
            1 => self.recipe = RECIPES[usize::from(self.recipe == RECIPES[0])],
            _ => self.model = *MODELS.choose(random).unwrap(),
        }
    }
}

impl Replies {
    fn of(daemon: &Daemon) -> Self {
        let adapted = daemon.chat("live:tuned");
        Self { plain: daemon.chat("live").said(), adapted: (adapted.status != 404).then(|| adapted.said()) }
    }

    fn all(&self) -> impl Iterator<Item = &String> {
        [&self.plain].into_iter().chain(&self.adapted)
    }
}

impl Oracle {
    fn current(&self) -> &Replies {
        &self.releases.last().unwrap().replies
    }

    fn allows(&self, replies: &Replies) -> bool {
        replies.plain != REFUSED
            && !self.left.contains(replies)
            && replies.all().all(|one| !self.blocked.contains(one))
    }

    fn release(&mut self, replies: Replies) {
        self.releases.retain(|earlier| earlier.replies != replies);
        self.releases.push(Earlier { replies, may_be_collected: false });
    }

    /// The places in `releases` that a rollback could go to, the best first.
    fn targets(&self) -> Vec<usize> {
        (0..self.releases.len() - 1)
            .rev()
            .filter(|index| self.allows(&self.releases[*index].replies))
            .collect()
    }

    fn collect(&mut self) {
        let (target, current) = (self.targets().first().copied(), self.releases.len() - 1);
        for (index, earlier) in self.releases[..current].iter_mut().enumerate() {
            earlier.may_be_collected |= Some(index) != target;
        }
    }

    /// `outcome` is what is served after a rollback that has succeeded.
    fn roll_back(&mut self, outcome: Option<Replies>) {
        for index in self.targets() {
            let target = &self.releases[index];
            if outcome.as_ref() == Some(&target.replies) {
                let (left, target) = (self.current().clone(), target.replies.clone());
                self.blocked
                    .extend(left.all().filter(|reply| target.all().all(|own| own != *reply)).cloned());
                self.left.push(left);
                return self.release(target);
            }
            assert!(target.may_be_collected, "the rollback gave {outcome:?}, and not {:?}", target.replies);
        }
        assert_eq!(outcome, None, "the rollback went to no earlier release that is allowed");
    }
}

/// Returns how many requests were answered. One that a kill cuts off is no failure.
fn keep_asking(shared: &RwLock<Shared>) -> usize {
    let mut answered = 0;
    for model in ["live", "live:tuned"].into_iter().cycle() {
        std::thread::sleep(Duration::from_millis(15));
        let shared = shared.read().unwrap();
        let Some(daemon) = &shared.daemon else { break };
        let Some((status, reply)) = daemon.try_chat(model) else { continue };
        if status == 200 {
            let said = text(&reply["choices"][0]["message"]["content"]).to_owned();
            assert!(said != REFUSED && !shared.blocked.contains(&said), "`{model}` has said {said}");
            answered += 1;
        } else {
            assert_ne!(model, "live", "{status}: {reply}");
        }
    }
    answered
}

/// Returns after how many of the acts a hold had to keep the spec's bytes out.
fn live_through(seed: u64, acts: usize) -> usize {
    let (home, mut random) = (home(), StdRng::seed_from_u64(seed));
    adaptable("JO!").save(home.path("copy"));
    for reply in ADAPTERS.into_iter().flatten() {
        save_adapter(&home, &format!("lora-{reply}"), reply);
    }
    let mut spec = Spec { model: MODELS[0], adapter: None, recipe: RECIPES[0] };
    let mut name = "job".to_owned();
    let mut oracle = Oracle::default();
    let mut daemon = home.daemon();
    release(&home, &daemon, &name, spec.text());
    oracle.release(spec.replies());
    let shared = RwLock::new(Shared { daemon: Some((*daemon).clone()), blocked: Vec::new() });

    let mut held = 0;
    let mut act = |number: usize| {
        let kind = ACTS.choose_weighted(&mut random, |(_, weight)| *weight).unwrap().0;
        match kind {
            "rollback" => {
                let has_worked = daemon.cli(&["rollback", &name]).code == 0;
                oracle.roll_back(has_worked.then(|| Replies::of(&daemon)));
                shared.write().unwrap().blocked.clone_from(&oracle.blocked);
            }
            "resume" => {
                shared.write().unwrap().blocked.clear();
                oracle.left.clear();
                oracle.blocked.clear();
                daemon.cli(&["resume", &name]).ok();
            }
            _ => {
                if kind.contains("rename") {
                    name = format!("job-{number}");
                }
                if kind.contains("edit") {
                    spec.edit(&mut random);
                }
                commit(&home, &[(&name, spec.text())]);
            }
        }
        // These meet the daemon while it is at work.
        let disturbance = *["none", "none", "gc", "restart"].choose(&mut random).unwrap();
        println!("seed {seed}, act {number}: {kind}, {disturbance}; the spec is {:?}", spec.replies());
        if disturbance != "none" {
            // The pause picks the moment of the disturbance. The test holds for any length of it.
            std::thread::sleep(Duration::from_millis(random.random_range(0..30u64).pow(2)));
        }
        if disturbance == "gc" {
            daemon.cli(&["gc"]).ok();
            oracle.collect();
        } else if disturbance == "restart" {
            signal(daemon.id(), rustix::process::Signal::KILL);
            daemon.ended();
            daemon = home.daemon();
            shared.write().unwrap().daemon = Some((*daemon).clone());
        }

        let is_ready = daemon.wait(&name).code == 0;
        assert_eq!(is_ready, oracle.allows(&spec.replies()), "{}", daemon.status(&name));
        if is_ready {
            oracle.release(spec.replies());
        } else if spec.model.1 != REFUSED && kind != "rollback" {
            held += 1;
        }
        if disturbance == "gc" {
            oracle.collect();
        }
        assert_eq!((&Replies::of(&daemon), daemon.jobs()), (oracle.current(), vec![name.clone()]));
    };
    std::thread::scope(|scope| {
        let client = scope.spawn(|| keep_asking(&shared));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..acts).for_each(&mut act)));
        shared.write().unwrap().daemon = None;
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        assert!(client.join().unwrap() > 0);
    });
    held
}

#[test]
fn random_edits_renames_rollbacks_restarts_and_gc_never_serve_blocked_or_ungated_bytes() {
    assert!(live_through(1, 40) >= 5);
}

#[test]
#[ignore = "slow"]
fn nor_do_they_with_twelve_more_seeds() {
    // Most of the time goes into waiting for the folder to settle.
    std::thread::scope(|scope| {
        for first in [2, 5, 8, 11] {
            scope.spawn(move || (first..first + 3).for_each(|seed| _ = live_through(seed, 40)));
        }
    });
}
