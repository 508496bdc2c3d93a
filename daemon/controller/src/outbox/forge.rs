//! Posts commit statuses in the form that each git host takes.

use enginery_base::error::{Error, Result};
use enginery_base::secrets::{GIT_TOKEN, Secret};
use reqwest::header::HeaderValue;
use reqwest::{Client, RequestBuilder, Url};
use serde_json::json;

use super::identity::DaemonIdentity;
use crate::commit_status::{CommitState, CommitStatus};
use crate::source::git::{GitAddress, WebLocation};

/// This is GitHub's limit. The other hosts allow more.
const MAX_DESCRIPTION_CHARACTERS: usize = 140;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum GitHost {
    Github,
    Gitlab,
    #[value(alias = "forgejo")]
    Gitea,
    Off,
}

/// The commit status API of one repository.
pub struct Forge {
    host: GitHost,
    /// The endpoint, which lacks only the commit at its end.
    url: Url,
    token: Secret,
    /// The branch or tag that is followed, if one is named.
    followed: Option<String>,
}

impl Forge {
    /// Returns `None` if no statuses are to be posted. `named_host` and `api_root` are the user's options. Without
    /// `named_host`, only the public hosts are recognized.
    pub fn new(
        address: &GitAddress,
        reference: &str,
        named_host: Option<GitHost>,
        api_root: Option<Url>,
    ) -> Result<Option<Self>> {
        let host = named_host.or(public_host(&address.web_location())).unwrap_or(GitHost::Off);
        if host == GitHost::Off {
            if api_root.is_some() {
                return Err(Error::usage(
                    "--git-api has no effect without commit statuses",
                    "name the kind of host with --commit-status",
                ));
            }
            return Ok(None);
        }
        let Some(token) = address.token.clone() else {
            if named_host.is_some() || api_root.is_some() {
                return Err(Error::usage("commit statuses need a token", format!("set {GIT_TOKEN}")));
            }
            return Ok(None);
        };
        let url = statuses_url(host, &address.web_location(), api_root).ok_or_else(|| {
            Error::usage(
                format!("{} does not tell where the host's API is", address.url),
                "name it with --git-api",
            )
        })?;
        // This strips `refs/heads/` or `refs/tags/`.
        let followed = reference.splitn(3, '/').nth(2).map(Into::into);
        Ok(Some(Self { host, url, token, followed }))
    }

    pub(super) fn request(
        &self,
        client: &Client,
        status: &CommitStatus,
        identity: &DaemonIdentity,
    ) -> RequestBuilder {
        let state = match (status.outcome, self.host) {
            (CommitState::Pending, _) => "pending",
            (CommitState::Success, _) => "success",
            (CommitState::Failure, GitHost::Gitlab) => "failed",
            (CommitState::Failure, _) => "failure",
            (CommitState::Cancelled, GitHost::Gitlab) => "canceled",
            (CommitState::Cancelled, _) => "error",
        };
        let mut context = vec!["enginery"];
        context.extend(identity.name.as_deref());
        context.extend(status.job.as_deref());
        let description = fit_description(&status.description);
        let mut body = json!({ "state": state, "context": context.join("/"), "description": description });
        if let Some(page) = identity.page_url(status.job.as_deref()) {
            body["target_url"] = page.into();
        }
        // Without `ref`, GitLab takes the commit's newest pipeline, which may be another branch's.
        if let (GitHost::Gitlab, Some(followed)) = (self.host, &self.followed) {
            body["ref"] = followed.as_str().into();
        }
        let (header, scheme) = match self.host {
            GitHost::Gitlab => ("private-token", ""),
            GitHost::Gitea => ("authorization", "token "),
            _ => ("authorization", "Bearer "),
        };
        let mut token =
            HeaderValue::try_from(format!("{scheme}{}", self.token.expose())).expect("a secret is printable");
        token.set_sensitive(true);
        client.post(format!("{}/{}", self.url, status.commit)).header(header, token).json(&body)
    }
}

fn public_host(location: &WebLocation) -> Option<GitHost> {
    match location.origin.as_deref() {
        Some("https://github.com") => Some(GitHost::Github),
        Some("https://gitlab.com") => Some(GitHost::Gitlab),
        Some("https://codeberg.org" | "https://gitea.com") => Some(GitHost::Gitea),
        _ => None,
    }
}

/// Returns the endpoint for a repository's statuses, or `None` if it cannot be derived from the location.
fn statuses_url(host: GitHost, location: &WebLocation, api_root: Option<Url>) -> Option<Url> {
    // Only GitLab has nested groups. Elsewhere, the segments before `owner/repo` are the path prefix under which the
    // git host is served.
    let prefix_length = if host == GitHost::Gitlab { 0 } else { location.path.len().checked_sub(2)? };
    let (prefix, repo) = location.path.split_at(prefix_length);
    let mut url = match api_root {
        Some(url) => url,
        None => default_api_root(host, location, prefix)?,
    };
    let project = match host {
        GitHost::Gitlab => vec!["projects".into(), repo.join("/")],
        _ => [&["repos".into()], repo].concat(),
    };
    url.path_segments_mut().ok()?.pop_if_empty().extend(project).push("statuses");
    Some(url)
}

fn default_api_root(host: GitHost, location: &WebLocation, prefix: &[String]) -> Option<Url> {
    let origin = location.origin.clone()?;
    let root = match host {
        GitHost::Github if public_host(location).is_some() => "https://api.github.com".into(),
        GitHost::Github => format!("{origin}/api/v3"),
        GitHost::Gitlab => format!("{origin}/api/v4"),
        _ => [&[origin], prefix, &["api/v1".into()]].concat().join("/"),
    };
    root.parse().ok()
}

/// Cuts a description to GitHub's limit, and replaces control characters with spaces. Characters that take four bytes
/// in UTF-8 are replaced too, because GitHub refuses them.
fn fit_description(text: &str) -> String {
    let text: Vec<char> =
        text.chars().map(|c| if c.is_control() || c.len_utf8() > 3 { ' ' } else { c }).collect();
    if text.len() <= MAX_DESCRIPTION_CHARACTERS {
        return text.into_iter().collect();
    }
    text[..MAX_DESCRIPTION_CHARACTERS - 1].iter().chain(&['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_follows_from_the_repository_s_address() {
        let api = |text: &str, host| {
            let mut address = GitAddress::new(text).unwrap();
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
            api("ssh://git@git.test:2222/a/b", Some(GitHost::Github)),
            "https://git.test/api/v3/repos/a/b/statuses"
        );
        assert_eq!(
            api("http://git.test:3000/tea/a/b.git/", Some(GitHost::Gitea)),
            "http://git.test:3000/tea/api/v1/repos/a/b/statuses"
        );
        assert_eq!(api("https://git.test/a/b.git", None), "");
    }
}
