//! Users, as people spell them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::unistd::User;
use protocol::FullName;

use crate::output;

/// Fit to print. It is the number for a user who has no name.
pub fn name(uid: u32) -> String {
    /// A look-up can wait for a network, and tables name the same few users again and again.
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || match User::from_uid(uid.into()) {
        Ok(Some(user)) => output::word(&user.name),
        _ => uid.to_string(),
    };
    NAMES.lock().expect("a panic ends the process").entry(uid).or_insert_with(look_up).clone()
}

/// Reads an argument that is a user's name or uid.
pub fn parse(text: &str) -> Result<u32, String> {
    text.parse().or_else(|_| match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        Ok(None) => Err("there is no such user; `getent passwd` lists them, or give a uid".into()),
        Err(cause) => Err(format!("cannot look the user up ({cause}); give the uid")),
    })
}

/// A domain as `USER/NAME`, which means the same to everybody.
pub fn spell(domain: &FullName) -> String {
    format!("{}/{}", name(domain.user), domain.name)
}
