//! Mapped memory: sealed memfds that processes share, and private staging.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

const SIZE_SEALS: SealFlag = SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW);
/// From `linux/mempolicy.h`.
const MPOL_PREFERRED: libc::c_long = 1;

/// It is unmapped when dropped.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: it owns its pages as a `Box<[u8]>` does, and lends them by the same rules.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn private(bytes: usize) -> io::Result<Self> {
        Self::new(bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// The whole of a memfd that cannot shrink, so that no access can fault.
    ///
    /// Lend it as a slice only where no other process writes meanwhile. Otherwise use [`Self::copy_to`].
    pub fn shared(memfd: &File) -> io::Result<Self> {
        if !SealFlag::from_bits_truncate(fcntl(memfd, FcntlArg::F_GET_SEALS)?).contains(SIZE_SEALS) {
            return Err(io::Error::other("the memfd's size is not sealed"));
        }
        let bytes = usize::try_from(memfd.metadata()?.len()).map_err(io::Error::other)?;
        Self::new(bytes, libc::MAP_SHARED, memfd.as_raw_fd())
    }

    /// In huge pages where it can be.
    fn new(bytes: usize, flags: libc::c_int, fd: libc::c_int) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, fd, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let mapping = Self { start: start.ok_or_else(io::Error::last_os_error)?, bytes };
        mapping.advise(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the pages stay mapped for as long as the borrow, and any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as `as_slice`, and this borrow is the only one.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Another process may be writing: the copy is then a mixture, but one that changes no more.
    pub fn copy_to(&self, offset: usize, copy: &mut [u8]) {
        assert!(offset.checked_add(copy.len()).is_some_and(|end| end <= self.bytes), "read past a mapping");
        // SAFETY: the range is mapped, no reference to it is made, and `copy` cannot lie in it while `self` is lent.
        unsafe { std::ptr::copy_nonoverlapping(self.as_ptr().add(offset), copy.as_mut_ptr(), copy.len()) }
    }

    /// For pages not yet allocated, whoever touches them first. A full node spills to the nearest other one.
    pub fn prefer_node(&self, node: usize) -> io::Result<()> {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask: Vec<libc::c_ulong> = vec![0; node / BITS + 1];
        mask[node / BITS] = 1 << (node % BITS);
        let (start, nodes) = (self.as_ptr(), mask.len() * BITS + 1);
        // SAFETY: the range is this mapping, and the kernel reads one bit less than `nodes` from the mask.
        let result = unsafe {
            libc::syscall(libc::SYS_mbind, start, self.bytes, MPOL_PREFERRED, mask.as_ptr(), nodes, 0)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Allocates every page and keeps it in memory.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping, and its contents do not change.
        let result = unsafe { libc::mlock(self.as_ptr().cast(), self.bytes) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Maps every page now, which is several times quicker than a fault for each.
    pub fn populate(&self) {
        self.advise(libc::MADV_POPULATE_WRITE);
    }

    /// Keeps it out of core dumps and children.
    pub fn conceal(&self) {
        self.advise(libc::MADV_DONTDUMP);
        self.advise(libc::MADV_DONTFORK);
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the range is this mapping, and none of the advice given here changes its contents.
        unsafe { libc::madvise(self.as_ptr().cast(), self.bytes, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every borrow of it has ended.
        unsafe { libc::munmap(self.as_ptr().cast(), self.bytes) };
    }
}

/// Shared memory of a fixed size, that knows whether those it was lent to still have it.
#[derive(Debug)]
pub struct Memfd(File);

impl Memfd {
    pub fn new(bytes: u64) -> io::Result<Self> {
        let file =
            File::from(memfd_create(c"smpdc-buffer", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(bytes)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SIZE_SEALS | SealFlag::F_SEAL_SEAL))?;
        Ok(Self(file))
    }

    pub fn map(&self) -> io::Result<Mapping> {
        Mapping::shared(&self.0)
    }

    /// A new opening with a file lock, which lasts until its last descriptor and its last mapping are gone.
    pub fn lend(&self) -> io::Result<File> {
        let file =
            File::options().read(true).write(true).open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        file.try_lock_shared()?;
        Ok(file)
    }

    /// False while it is lent. Otherwise frees its pages, which a borrower that merely unlocked it would keep.
    pub fn reclaim(&self) -> bool {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        self.0.try_lock().is_ok() && fallocate(&self.0, punch, 0, libc::off_t::MAX).is_ok()
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reclaimed_once_its_last_mapping_is_gone() {
        let memfd = Memfd::new(8192).unwrap();
        let lent = memfd.lend().unwrap();
        assert!(lent.set_len(0).is_err() && lent.set_len(1 << 20).is_err());
        let mut mapping = Mapping::shared(&lent).unwrap();
        mapping.as_mut_slice()[5000] = 7;
        drop(lent);
        assert!(!memfd.reclaim());
        assert_eq!(memfd.map().unwrap().as_slice()[5000], 7);

        drop(mapping);
        assert!(memfd.reclaim());
        assert_eq!(memfd.map().unwrap().as_slice()[5000], 0);
    }

    #[test]
    fn a_file_that_could_shrink_is_not_mapped() {
        let file = File::from(memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(4096).unwrap();
        assert!(Mapping::shared(&file).is_err());
    }
}
