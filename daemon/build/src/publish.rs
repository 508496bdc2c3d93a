//! Puts an engine that has passed on the Hub, with its report and a model card.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_artifact::engine::{self, MAX_MANIFEST_BYTES, Manifest};
use enginery_artifact::{Attachments, CARD, Journal, MAX_TEXT_BYTES, Published, Report};
use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Class, Error, Result};
use enginery_hub::{Local, Upload};
use enginery_model::digest;
use enginery_spec::{Job, Origin, Publish};
use serde_json::{Value, json};

use crate::Builder;

impl Builder {
    pub(super) async fn publish(
        &self,
        job: &Job,
        wanted: &Publish,
        report: &Report,
        journal: &Journal,
    ) -> Result<Published> {
        journal.step("publish");
        let (repo, folder) = (wanted.hub.as_str(), self.state.engine(&report.engine));
        let within = |name: &str| wanted.path.as_ref().map_or(name.into(), |path| format!("{path}/{name}"));
        let upload = Upload { hub: &self.hub, repo, notes: self.state.cache("uploads"), journal };
        let (parent, is_private) = upload.open(wanted.private != Some(false)).await?;
        if !is_private && wanted.private != Some(false) {
            let hint = "set `publish.private: false`, or make it private";
            return Err(job.refusal("publish.hub", &format!("is {repo}, which is public"), hint).into());
        }
        if is_private && wanted.private == Some(false) {
            return Err(job
                .refusal(
                    "publish.private",
                    &format!("is false, but {repo} is private"),
                    "make it public on the Hub, or remove the key",
                )
                .into());
        }
        let published = |commit: String| Published { hub: repo.into(), path: wanted.path.clone(), commit };
        let at = (repo, parent.as_deref().unwrap_or("main"));
        let there = async |name: &str, limit| self.hub.glance(at, &within(name), limit, journal).await;

        let (checked, sha256) = (folder.clone(), report.engine_sha256.clone());
        let manifest = tokio::task::spawn_blocking(move || engine::verify(&checked, Some(&sha256))).await??;
        let own = engine::pin(&folder)?.0.digest;
        let old = there(MANIFEST, MAX_MANIFEST_BYTES as usize).await?;
        let license = self.license(report, journal).await?;
        let license_name = wanted.license.clone().or(license.name).unwrap_or_else(|| {
            journal.log("warning: the model's card names no licence, so it is published as `unknown`; `publish.license` names one".to_owned());
            "unknown".into()
        });
        let card = card(job, wanted, report, &license_name);
        let old_card = there(CARD, MAX_TEXT_BYTES).await?;
        // A gate that only ran again is no news.
        let is_same = old.as_ref().is_some_and(|old| digest::of_bytes(old) == own)
            && old_card.as_ref().is_some_and(|old| {
                old.starts_with(card.split(REPORT_HEADING).next().unwrap_or_default().as_bytes())
            });
        let mut texts = BTreeMap::new();
        for (name, own) in &license.files {
            match there(name, MAX_TEXT_BYTES).await? {
                None => _ = texts.insert(name.as_str(), own.clone().into_bytes()),
                Some(theirs) if theirs == own.as_bytes() => {}
                Some(_) => journal.log(format!(
                    "warning: {repo} keeps its {}, which differs from the model's",
                    within(name)
                )),
            }
        }
        if is_same
            && texts.is_empty()
            && let Some(commit) = parent.clone()
        {
            journal.log(format!("{repo} has this engine already"));
            return Ok(published(commit));
        }
        let old = old.and_then(|bytes| Manifest::parse(&String::from_utf8_lossy(&bytes)).ok());
        let is_ours = |name: &&str| {
            old.as_ref()
                .is_some_and(|old| old.files.contains_key(*name) || [CARD, REPORT, MANIFEST].contains(name))
        };
        for name in manifest.files.keys().map(String::as_str).chain([CARD, REPORT, MANIFEST]) {
            if !is_ours(&name) && there(name, 1).await?.is_some() {
                let message = format!(
                    "{repo} has a {} that Enginery did not put there, and it would be replaced",
                    within(name)
                );
                return Err(Error::new(
                    Class::Denied,
                    message,
                    "name another repository, or a folder in `publish.path`",
                ));
            }
        }

        let (staging, alone) = (
            self.state.stage()?,
            Report { attached: Attachments::default(), published: None, ..report.clone() },
        );
        texts.extend([(CARD, card.into_bytes()), (REPORT, format!("{:#}\n", json!(alone)).into_bytes())]);
        let mut files = Vec::new();
        let mut add = |folder: &Path, name: &str, sha256: String| -> Result<()> {
            let path = folder.join(name);
            files.push(Local {
                name: within(name),
                size: path.metadata().map_err(Error::io(&path))?.len(),
                path,
                sha256,
            });
            Ok(())
        };
        manifest.files.iter().try_for_each(|(name, sha256)| add(&folder, name, sha256.clone()))?;
        add(&folder, MANIFEST, own)?;
        for (name, bytes) in texts {
            std::fs::write(staging.folder.path().join(name), &bytes)
                .map_err(Error::io(staging.folder.path()))?;
            add(staging.folder.path(), name, digest::of_bytes(&bytes))?;
        }
        let mut stale = Vec::new();
        for name in
            old.iter().flat_map(|old| old.files.keys()).filter(|name| !manifest.files.contains_key(*name))
        {
            stale.extend(there(name, 1).await?.map(|_| within(name)));
        }
        let commit = upload
            .commit(&files, &stale, &format!("Engine {} of {}", report.engine, job.name), parent.as_deref())
            .await?;
        journal.log(format!("published to {repo} as the commit {commit:.12}"));
        Ok(published(commit))
    }
}

const REPORT_HEADING: &str = "## Report";

/// Markdown takes an indented block as it is, whatever that holds.
fn block(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("    {line}\n")).collect()
}

fn without_empty(value: &mut Value) {
    if let Value::Object(keys) = value {
        keys.values_mut().for_each(without_empty);
        keys.retain(|_, inner| ![Value::Null, json!([]), json!({})].contains(inner));
    }
}

fn card(job: &Job, wanted: &Publish, report: &Report, license: &str) -> String {
    let (mut spec, runtime) = (json!(job.spec), report.placement.runtime);
    without_empty(&mut spec);
    // It has been merged into the rest.
    spec.as_object_mut().and_then(|keys| keys.shift_remove("extends"));
    if job.spec.serve.is_none() {
        spec["serve"] = false.into();
    }
    let base = if let Origin::Hub { repo, .. } = &job.origin {
        format!("base_model: {}\n", json!(repo))
    } else {
        String::new()
    };
    let source =
        format!("{}\ncommit {}\nlicence {license}", report.model, report.commit.as_deref().unwrap_or("none"));
    let file = wanted.path.as_ref().map(|path| format!(", file: {path}/{MANIFEST}")).unwrap_or_default();
    let target =
        if runtime.is_embedded() { String::new() } else { format!("\ntarget: {{runtime: {runtime}}}") };
    format!(
        "---\nlicense: {}\n{base}tags: [enginery]\n---\n\n# {}\n\nAn engine for the runtime {runtime}, compiled and gated by Enginery. \
         A spec takes it as it is:\n\n{}\n## Source\n\n{}\n## Spec\n\n{}\n{REPORT_HEADING}\n\n{}",
        json!(license),
        job.name,
        block(&format!("model: {{hub: {}{file}}}{target}", wanted.hub)),
        block(&source),
        block(&format!("{spec:#}")),
        block(&crate::show::report(report)),
    )
}
