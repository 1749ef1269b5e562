//! The two moments at which a restore concerns the list of domains: it takes a name, and it becomes a domain.

use std::sync::Arc;

use backup::Order;
use protocol::ErrorKind::{AlreadyExists, Denied, Limit};
use protocol::names::{ROOT_UID, bare_name};
use protocol::{DomainRestore, Error, FullName};
use smpdc_core::{Digest, DomainSettings, Marks};
use store::Draft;

use super::table::{Registry, refusal};
use crate::random::random;

impl Registry {
    /// The name is taken for as long as the mark lives.
    pub fn begin_restore(
        &mut self,
        uid: u32,
        params: DomainRestore,
    ) -> Result<(Order, Draft, Arc<()>), Error> {
        let DomainRestore { domain, from, local: makes_local } = params;
        let name = FullName::parse(&domain, uid);
        if name.user != uid && uid != ROOT_UID {
            return Err(Denied.because(format_args!(
                "only root may restore a domain for another user; for one of your own, add --as {}",
                bare_name(&domain)
            )));
        }
        self.check_free(&name)?;
        if name.user == uid {
            self.check_free(&self.name_for_creation(uid, &domain)?)?;
        }
        self.reserved.retain(|_, mark| mark.strong_count() > 0);
        if let Some(other) = self.reserved.keys().find(|other| other.user == name.user) {
            let cause = format_args!(
                "domain {other} is being restored, and a user restores one at a time; wait for it"
            );
            return Err(Limit.because(cause).passing());
        }
        self.check_room(name.user)?;
        let (identity, mark) = (Digest(random()), Arc::new(()));
        let draft = self.store.draft(name.name.clone(), identity.short());
        let draft = draft.map_err(|cause| refusal("restore", &name, &cause))?;
        self.reserved.insert(name.clone(), Arc::downgrade(&mark));
        let (from, floors, highest) = (from.unwrap_or(domain), self.floors(), self.highest_marks());
        Ok((Order { name, from, makes_local, identity, floors, highest }, draft, mark))
    }

    /// Its shard then loads it.
    pub fn finish_restore(&mut self, draft: &mut Draft, settings: DomainSettings) -> Result<(), Error> {
        let name = settings.full_name();
        // Another host may have made a replicated domain of that name, and its creator other domains.
        self.check_free(&name)?;
        self.check_count(name.user)?;
        let location = self.store.adopt(draft).map_err(|cause| refusal("restore", &name, &cause))?;
        self.open(location, settings, None);
        Ok(())
    }

    fn check_free(&self, name: &FullName) -> Result<(), Error> {
        if self.shared.sharded.routes.shard_of(name).is_none() {
            return Ok(());
        }
        Err(AlreadyExists.because(format_args!(
            "domain {name} exists, and a restore never replaces one; choose another name with --as, or delete it first"
        )))
    }

    fn highest_marks(&self) -> Marks {
        let mut marks = self.floors();
        for shard in self.shared.shards.iter() {
            for (index, generation) in shard.borrow().iter().map(|hosted| hosted.high_water_marks()) {
                marks.raise(Marks { index, generation });
            }
        }
        marks
    }
}
