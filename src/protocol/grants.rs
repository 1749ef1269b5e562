//! `domain.grant` and `domain.grants`.

use crate::domains::Capability;
use crate::error::Error;
use crate::limits::{Validate, check_count, check_name};
use crate::text::Text;

words! {
    /// What `domain.grant` does to the user's earlier grant.
    #[derive(Default)]
    GrantChange {
        #[default]
        Replace,
        /// It takes nothing away, and adds no target that it does not name.
        Add,
        /// With `targets`, it takes those from `deliver`, and `deliver` itself only with the last of them.
        Remove,
    };
}

params! {
    DomainGrant { domain: Text, uid: u32, capabilities: Vec<Capability> } optional {
        targets: Option<Vec<Text>>,
        change: GrantChange,
    };
    DomainGrants { domain: Text };
}

results! {
    Grants { grants: Vec<GrantInfo> };

    /// All that a user may do after a change. A revocation leaves no capabilities.
    GrantInfo {
        index: u64,
        uid: u32,
        capabilities: Vec<Capability>,
        /// Of `deliver`. `None` allows every target.
        targets: Option<Vec<Text>>,
        /// Who made the change, and when. Earlier releases did not store that.
        by: Option<u32>,
        time_ms: Option<u64>,
    };
}

impl Validate for DomainGrant {
    fn validate(&self) -> Result<(), Error> {
        check_count("capabilities", self.capabilities.len())?;
        let targets = self.targets.as_deref().unwrap_or_default();
        check_count("targets", targets.len())?;
        targets.iter().try_for_each(|target| check_name("target", target))
    }
}

impl Validate for DomainGrants {}
