//! `buffer.*`.
//!
//! To run work on a GPU buffer, a client takes these steps, in the GPU's primary context:
//!
//! 1. Map `mapped_bytes` of the lease's descriptor. For `host` memory: `mmap`, then `cuMemHostRegister` with
//!    `DEVICEMAP`, because each process pins for its own DMA. For `device` memory: `cuMemImportFromShareableHandle`,
//!    `cuMemAddressReserve`, `cuMemMap` and `cuMemSetAccess`.
//! 2. Call `buffer.launch`, and keep its descriptor open until the work has completed. Closing it, as an exit does,
//!    abandons the work.
//! 3. Queue the work on a stream, and then `cuStreamWriteValue64` of `sequence` at `sequence_offset`, with the default
//!    flags.
//! 4. Wait with `buffer.status`. The daemon cannot see a fault in your context, so check the stream too.
//!
//! The stream writes that number only after the work, so the daemon needs no other sign. It looks every millisecond
//! while somebody waits. No CUDA event is shared, because the driver keeps a shared one in a file that only its maker
//! can open.
//!
//! Contents are **stale** if the attached branch has failed, or the attached fence has died, by the time the work
//! completes or a store begins. They are also stale if the launcher left first. `blob.store` refuses them with
//! `bad_state` until the buffer is attached or launched again. A takeover after the store is caught by the commit's
//! fence.

use crate::error::{Error, ErrorKind};
use crate::limits::{Validate, check_duration, check_label, check_size};
use crate::text::Text;

/// Far above any quota, and far below where sizes overflow.
const BUFFER_BYTES_MAX: u64 = 1 << 46;

words! {
    /// Where a buffer's bytes are.
    #[derive(Default)]
    Memory {
        #[default]
        Host,
        Device,
    };

    BufferState {
        /// Its user may fill it.
        TentativeWritable,
        /// A GPU may be working on it. It cannot be stored or freed.
        DevicePending,
        /// That work has completed, and still counts.
        HostReadable,
        /// It is being stored.
        SubmittedForCommit,
        /// Its lease has ended.
        Retired,
    };
}

params! {
    BufferLease { bytes: u64 } optional {
        /// A UUID, a MIG instance's name or a PCI address.
        gpu: Option<Text>,
        memory: Memory,
    };
    BufferRelease { buffer: Text };
    /// Says what the buffer's next contents are computed for. With neither a branch nor a fence, nothing.
    BufferAttach { domain: Text, buffer: Text } optional { branch: Option<Text>, fence: Option<Text> };
    BufferUsage {};
    BufferLaunch { buffer: Text };
    BufferStatus { buffer: Text } optional { wait_ms: u64 };
}

results! {
    /// Comes with a descriptor: a memfd, or a CUDA shareable handle.
    Leased {
        buffer: Text,
        bytes: u64,
        /// Whether it cannot be paged out.
        locked: bool,
        /// Why it is not locked.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        warning: Option<String>,
        /// Where its pages were asked for.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        numa_node: Option<usize>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        gpu: Option<GpuLease>,
    };

    GpuLease {
        uuid: Text,
        /// The whole allocation: the buffer, padding, and the sequence number.
        mapped_bytes: u64,
        /// Where a stream writes a launch's sequence number, in 64 bits.
        sequence_offset: u64,
    };

    /// Comes with a descriptor, which the launcher keeps open until the work has completed.
    Launched { sequence: u64 };

    /// Of the caller, or for an administrator of all users.
    BufferTotals { leases: u64, host_bytes: u64, device_bytes: u64 };

    BufferInfo {
        state: BufferState,
        /// Its contents were set aside, and cannot be stored.
        stale: bool,
    };
}

impl Validate for BufferUsage {}

impl Validate for BufferLease {
    fn validate(&self) -> Result<(), Error> {
        check_size("a buffer", self.bytes, BUFFER_BYTES_MAX, "bytes")?;
        match &self.gpu {
            _ if self.bytes == 0 => Err(ErrorKind::Invalid.because("bytes must be at least 1")),
            Some(gpu) => check_label("gpu", gpu),
            None if self.memory == Memory::Device => {
                Err(ErrorKind::Invalid.because("`device` memory needs a `gpu`"))
            }
            None => Ok(()),
        }
    }
}

impl Validate for BufferRelease {
    fn validate(&self) -> Result<(), Error> {
        check_label("buffer", &self.buffer)
    }
}

impl Validate for BufferAttach {
    fn validate(&self) -> Result<(), Error> {
        check_label("buffer", &self.buffer)?;
        check_label("branch", self.branch.as_deref().unwrap_or_default())?;
        check_label("fence", self.fence.as_deref().unwrap_or_default())
    }
}

impl Validate for BufferLaunch {
    fn validate(&self) -> Result<(), Error> {
        check_label("buffer", &self.buffer)
    }
}

impl Validate for BufferStatus {
    fn validate(&self) -> Result<(), Error> {
        check_label("buffer", &self.buffer)?;
        check_duration("wait_ms", self.wait_ms)
    }
}
