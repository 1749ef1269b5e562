//! What the daemon must do for a request that the domain has allowed and cannot answer by itself.

use protocol::{BlobStore, FullName, Text};

use crate::state::BlobFile;

/// What a buffer's contents are computed for. They are stale once the branch has failed or the fence has died.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attachment {
    pub domain: FullName,
    pub branch: Option<Text>,
    pub fence: Option<Text>,
}

/// Asks for the decisions in the log above `after_index`, and up to `through_index`.
#[derive(Clone, Copy, Debug, Hash)]
pub struct LogQuery {
    pub after_index: u64,
    pub through_index: u64,
    pub limit: Option<usize>,
    pub with_grants: bool,
}

#[derive(Clone, Debug, Hash)]
pub enum IoTask {
    ListCommits(LogQuery),
    /// Make a durable file of the buffer, give it to `add_blob`, and answer with its name.
    StoreBlob(BlobStore),
    OpenBlob {
        file: BlobFile,
        verify: bool,
    },
    AttachBuffer {
        buffer: Text,
        attachment: Option<Attachment>,
    },
}

impl IoTask {
    /// The index that must be certain before it is run.
    pub(crate) fn shows_through(&self) -> u64 {
        if let Self::ListCommits(query) = self { query.through_index } else { 0 }
    }
}
