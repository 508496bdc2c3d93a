//! The value of `target.sdk`: which versions of a vendor's tool a spec accepts.

use std::str::FromStr;

use enginery_base::error::Result;
use pep440_rs::{Version, VersionSpecifiers};

/// As pip reads it. A bare version stands for all that start with it.
#[derive(Clone)]
pub struct Requirement(VersionSpecifiers);

impl FromStr for Requirement {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.trim();
        let text = if text.starts_with(|first: char| first.is_ascii_digit()) {
            format!("=={text}.*")
        } else {
            text.into()
        };
        text.parse().ok().filter(|_| !text.is_empty()).map(Self).ok_or(())
    }
}

impl Requirement {
    /// A release candidate or a vendor's own build counts as its release.
    pub fn allows(&self, version: &str) -> bool {
        let Ok(version) = version.parse::<Version>() else { return false };
        let is_named = self.0.iter().any(|own| own.version().is_pre()) && self.0.contains(&version);
        is_named || self.0.contains(&version.only_release())
    }

    /// The least that it allows is zero, one that it names, or just past such a one.
    pub fn allows_one_before(&self, release: [u64; 2]) -> bool {
        let named = self.0.iter().map(|own| own.version().clone()).chain([Version::new([0])]);
        let past = |version: &Version| Version::new(version.release().iter().chain(&[0, 0, 1]));
        let mut least = named.flat_map(|version| [past(&version), version]);
        least.any(|version| {
            version.only_release() < Version::new(release) && self.allows(&version.to_string())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_their_numbers() {
        let allows = |wanted: &str, found| wanted.parse::<Requirement>().unwrap().allows(found);
        assert!(
            allows(">=2.16", "2.100.1")
                && allows("1.2", "1.2.1")
                && allows("==1.2.0rc5", "1.2.0rc5")
                && allows(">=1.3", "1.3.0rc4")
        );
        assert!(!allows(">=2.16", "2.9") && !allows("1.2", "1.20") && !allows(">=1.2, <1.3", "1.3.0rc4"));
        let is_old = |wanted: &&str| wanted.parse::<Requirement>().unwrap().allows_one_before([1, 3]);
        assert!(["1", "<2", ">1.2", "==1.2.0rc5", "~=0.21", "!=1.2"].iter().all(is_old));
        assert!(![">=1.3", "1.3", "==1.3.0rc4", ">1.3"].iter().any(is_old));
        assert!(["new", " ", ">=", "1.2; rm"].iter().all(|text| text.parse::<Requirement>().is_err()));
    }
}
