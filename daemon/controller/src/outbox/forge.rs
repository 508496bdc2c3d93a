//! Commit statuses, as each git host takes them.

use enginery_base::error::{Error, Result};
use enginery_base::secrets::{GIT_TOKEN, Secret};
use reqwest::header::HeaderValue;
use reqwest::{Client, RequestBuilder, Url};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Identity;
use crate::source::git::Address;

/// GitHub's limit; the others allow more.
const DESCRIPTION_CHARACTERS: usize = 140;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Host {
    Github,
    Gitlab,
    #[value(alias = "forgejo")]
    Gitea,
    Off,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommitStatus {
    pub commit: String,
    /// `None` for the commit as a whole.
    pub job: Option<String>,
    pub outcome: Outcome,
    pub description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pending,
    Success,
    Failure,
    Cancelled,
}

pub struct Forge {
    host: Host,
    /// Up to the commit.
    url: Url,
    token: Secret,
    /// The branch or tag that is followed, if one is named.
    followed: Option<String>,
}

impl Forge {
    /// Unless it is `named`, the host is known only by the names of the public ones.
    pub fn new(
        address: &Address,
        reference: &str,
        named: Option<Host>,
        api: Option<Url>,
    ) -> Result<Option<Self>> {
        let (web, path) = address.web();
        let public = match web.as_deref() {
            Some("https://github.com") => Some(Host::Github),
            Some("https://gitlab.com") => Some(Host::Gitlab),
            Some("https://codeberg.org" | "https://gitea.com") => Some(Host::Gitea),
            _ => None,
        };
        let (host, token) = match (named.or(public), address.token.clone()) {
            (Some(Host::Off) | None, _) if api.is_some() => {
                return Err(Error::usage(
                    "--git-api has no effect without commit statuses",
                    "name the kind of host with --commit-status",
                ));
            }
            (Some(Host::Off) | None, _) => return Ok(None),
            (_, None) if named.is_none() && api.is_none() => return Ok(None),
            (_, None) => {
                return Err(Error::usage("commit statuses need a token", format!("set {GIT_TOKEN}")));
            }
            (Some(host), Some(token)) => (host, token),
        };
        let unknown = || {
            Error::usage(
                format!("{} does not tell where the host's API is", address.url),
                "name it with --git-api",
            )
        };
        // Only GitLab has groups within groups. Elsewhere, more parts are the folder that the host is under.
        let (under, repo) = path.split_at(if host == Host::Gitlab {
            0
        } else {
            path.len().checked_sub(2).ok_or_else(unknown)?
        });
        let usual = web.map(|web| match host {
            Host::Github if public.is_some() => "https://api.github.com".into(),
            Host::Github => format!("{web}/api/v3"),
            Host::Gitlab => format!("{web}/api/v4"),
            _ => [&[web], under, &["api/v1".into()]].concat().join("/"),
        });
        let mut url = api.or_else(|| usual?.parse().ok()).ok_or_else(unknown)?;
        let project = match host {
            Host::Gitlab => vec!["projects".into(), repo.join("/")],
            _ => [&["repos".into()], repo].concat(),
        };
        url.path_segments_mut().map_err(|()| unknown())?.pop_if_empty().extend(project).push("statuses");
        let followed = reference.splitn(3, '/').nth(2).map(Into::into);
        Ok(Some(Self { host, url, token, followed }))
    }

    pub(super) fn request(
        &self,
        client: &Client,
        status: &CommitStatus,
        identity: &Identity,
    ) -> RequestBuilder {
        let state = match (status.outcome, self.host) {
            (Outcome::Pending, _) => "pending",
            (Outcome::Success, _) => "success",
            (Outcome::Failure, Host::Gitlab) => "failed",
            (Outcome::Failure, _) => "failure",
            (Outcome::Cancelled, Host::Gitlab) => "canceled",
            (Outcome::Cancelled, _) => "error",
        };
        let context: Vec<&str> = [Some("enginery"), identity.name.as_deref(), status.job.as_deref()]
            .into_iter()
            .flatten()
            .collect();
        let mut body = json!({ "state": state, "context": context.join("/"), "description": shortened(&status.description) });
        identity.page(status.job.as_deref()).into_iter().for_each(|page| body["target_url"] = page.into());
        // Or GitLab takes the commit's newest pipeline, which may be another branch's.
        if let (Host::Gitlab, Some(followed)) = (self.host, &self.followed) {
            body["ref"] = followed.as_str().into();
        }
        let (name, scheme) = match self.host {
            Host::Gitlab => ("private-token", ""),
            Host::Gitea => ("authorization", "token "),
            _ => ("authorization", "Bearer "),
        };
        let mut token =
            HeaderValue::try_from(format!("{scheme}{}", self.token.expose())).expect("a secret is printable");
        token.set_sensitive(true);
        client.post(format!("{}/{}", self.url, status.commit)).header(name, token).json(&body)
    }
}

/// GitHub also refuses characters of four bytes.
fn shortened(text: &str) -> String {
    let text: Vec<char> =
        text.chars().map(|c| if c.is_control() || c.len_utf8() > 3 { ' ' } else { c }).collect();
    match text.get(DESCRIPTION_CHARACTERS) {
        None => text.into_iter().collect(),
        Some(_) => text[..DESCRIPTION_CHARACTERS - 1].iter().chain(&['…']).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_follows_from_the_repository_s_address() {
        let api = |text: &str, host| {
            let mut address = Address::new(text).unwrap();
            address.token = Secret::new("", "t").ok();
            Forge::new(&address, "HEAD", host, None)
                .unwrap()
                .map(|forge| forge.url.to_string())
                .unwrap_or_default()
        };
        assert_eq!(
            api("git@github.com:acme/models.git", None),
            "https://api.github.com/repos/acme/models/statuses"
        );
        assert_eq!(
            api("https://gitlab.com/a/b/c.git", None),
            "https://gitlab.com/api/v4/projects/a%2Fb%2Fc/statuses"
        );
        assert_eq!(
            api("ssh://git@git.test:2222/a/b", Some(Host::Github)),
            "https://git.test/api/v3/repos/a/b/statuses"
        );
        assert_eq!(
            api("http://git.test:3000/tea/a/b.git/", Some(Host::Gitea)),
            "http://git.test:3000/tea/api/v1/repos/a/b/statuses"
        );
        assert_eq!(api("https://git.test/a/b.git", None), "");
    }
}
