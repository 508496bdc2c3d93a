//! The value of `target.sdk`: which versions of a vendor's tool a spec accepts.

use std::str::FromStr;

use pep440_rs::{Version, VersionSpecifiers};

/// A version requirement as pip reads it. A bare version such as `1.2` allows every version that starts with it.
#[derive(Clone)]
pub struct VersionRequirement(VersionSpecifiers);

impl FromStr for VersionRequirement {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.trim();
        if text.is_empty() {
            return Err(());
        }
        let is_bare_version = text.starts_with(|first: char| first.is_ascii_digit());
        let specifiers = if is_bare_version { format!("=={text}.*").parse() } else { text.parse() };
        specifiers.map(Self).map_err(|_| ())
    }
}

impl VersionRequirement {
    /// Whether the version meets the requirement. A release candidate or a vendor's own build counts as its release.
    pub fn allows(&self, version: &str) -> bool {
        let Ok(version) = version.parse::<Version>() else { return false };
        let names_prerelease = self.0.iter().any(|specifier| specifier.version().is_pre());
        if names_prerelease && self.0.contains(&version) {
            return true;
        }
        self.0.contains(&version.only_release())
    }

    /// Whether any version before `release`, given as major and minor number, meets the requirement.
    pub fn allows_version_before(&self, release: [u64; 2]) -> bool {
        let release = Version::new(release);
        // The lowest allowed version is zero, a version that the requirement names, or one just above those.
        let mut bounds: Vec<Version> = self.0.iter().map(|specifier| specifier.version().clone()).collect();
        bounds.push(Version::new([0]));
        for bound in bounds {
            let just_above = Version::new(bound.release().iter().chain(&[0, 0, 1]));
            for version in [just_above, bound] {
                if version.only_release() < release && self.allows(&version.to_string()) {
                    return true;
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_their_numbers() {
        let allows = |wanted: &str, version| wanted.parse::<VersionRequirement>().unwrap().allows(version);
        assert!(
            allows(">=2.16", "2.100.1")
                && allows("1.2", "1.2.1")
                && allows("==1.2.0rc5", "1.2.0rc5")
                && allows(">=1.3", "1.3.0rc4")
        );
        assert!(!allows(">=2.16", "2.9") && !allows("1.2", "1.20") && !allows(">=1.2, <1.3", "1.3.0rc4"));
        let is_old =
            |wanted: &&str| wanted.parse::<VersionRequirement>().unwrap().allows_version_before([1, 3]);
        assert!(["1", "<2", ">1.2", "==1.2.0rc5", "~=0.21", "!=1.2"].iter().all(is_old));
        assert!(![">=1.3", "1.3", "==1.3.0rc4", ">1.3"].iter().any(is_old));
        assert!(["new", " ", ">=", "1.2; rm"].iter().all(|text| text.parse::<VersionRequirement>().is_err()));
    }
}
