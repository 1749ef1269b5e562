//! Large direct writes, from staging that is filled while earlier writes are in flight.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::slice::from_raw_parts_mut;

use io_uring::{IoUring, opcode, types};

use crate::aligned::BLOCK_BYTES;
use crate::mapping::Mapping;

/// A piece within a huge page is one segment to the disk. In small pages a few pieces fill its queue, and the
/// kernel's elevator then keeps other writes waiting for as long as the stream goes on.
const HUGE_PAGE_BYTES: usize = 2 << 20;

struct Slot {
    /// In the staging.
    start: usize,
    /// The offset and length of its write.
    flight: Option<(u64, usize)>,
}

pub struct BulkWriter<'a> {
    file: &'a File,
    /// Without one, each write blocks.
    ring: Option<IoUring>,
    staging: Rc<Mapping>,
    piece_bytes: usize,
    slots: Vec<Slot>,
}

impl<'a> BulkWriter<'a> {
    /// `depth` pieces of whole blocks can be in flight. With a depth of 1, or no io_uring, it needs no ring.
    pub fn new(file: &'a File, piece_bytes: usize, depth: u8) -> io::Result<Self> {
        let ring = (depth > 1).then(|| IoUring::new(depth.into()).ok()).flatten();
        let count = if ring.is_some() { depth.into() } else { 1 };
        let staging =
            Mapping::private((count * piece_bytes).next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES)?;
        let first = staging.as_ptr().align_offset(HUGE_PAGE_BYTES);
        let slots =
            (0..count).map(|number| Slot { start: first + number * piece_bytes, flight: None }).collect();
        Ok(Self { file, ring, staging: Rc::new(staging), piece_bytes, slots })
    }

    /// Writes the `bytes` that `fill` makes, and zeros up to the end of their last block.
    pub fn write<T>(
        &mut self,
        offset: u64,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> io::Result<T>,
    ) -> io::Result<T> {
        let number = loop {
            match self.slots.iter().position(|slot| slot.flight.is_none()) {
                Some(number) => break number,
                None => self.land_one()?,
            }
        };
        // SAFETY: the slot lies within the staging, apart from every other, and the kernel is not reading it.
        let slot = unsafe {
            from_raw_parts_mut(self.staging.as_ptr().add(self.slots[number].start), self.piece_bytes)
        };
        let piece = &mut slot[..bytes.next_multiple_of(BLOCK_BYTES)];
        piece[bytes..].fill(0);
        let filled = fill(&mut piece[..bytes])?;
        let Some(ring) = &mut self.ring else {
            return self.file.write_all_at(piece, offset).map(|()| filled);
        };

        let (fd, length) =
            (types::Fd(self.file.as_raw_fd()), u32::try_from(piece.len()).map_err(io::Error::other)?);
        let entry = opcode::Write::new(fd, piece.as_ptr(), length).offset(offset).build();
        // SAFETY: the slot is neither filled nor unmapped while it has a flight, and the file outlives `self`.
        unsafe { ring.submission().push(&entry.user_data(number as u64)) }.map_err(io::Error::other)?;
        self.slots[number].flight = Some((offset, piece.len()));
        ring.submit().map(|_| filled)
    }

    /// Waits for every write. None is flushed.
    pub fn finish(mut self) -> io::Result<()> {
        while self.flights() > 0 {
            self.land_one()?;
        }
        Ok(())
    }

    fn flights(&self) -> usize {
        self.slots.iter().filter(|slot| slot.flight.is_some()).count()
    }

    fn land_one(&mut self) -> io::Result<()> {
        let ring = self.ring.as_mut().expect("only a ring has flights");
        let completion = loop {
            if let Some(completion) = ring.completion().next() {
                break completion;
            }
            match ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        };
        let slot = &mut self.slots[usize::try_from(completion.user_data()).expect("it numbers a slot")];
        let (offset, bytes) = slot.flight.take().expect("each flight lands once");
        let result = completion.result();
        let written = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        // The rest of a short write, from the start of the block in which it stopped.
        let done = written - written % BLOCK_BYTES;
        self.file.write_all_at(&self.staging.as_slice()[slot.start..][done..bytes], offset + done as u64)
    }
}

impl Drop for BulkWriter<'_> {
    fn drop(&mut self) {
        while let flights @ 1.. = self.flights() {
            if self.land_one().is_err() && self.flights() == flights {
                // The ring itself has failed, and the kernel may still read the staging.
                return std::mem::forget(self.staging.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_land_in_place_at_any_depth() {
        for depth in [1, 3] {
            let file = tempfile::tempfile().unwrap();
            let mut writer = BulkWriter::new(&file, 2 * BLOCK_BYTES, depth).unwrap();
            for piece in 0..8_u8 {
                let fill = |staging: &mut [u8]| io::Read::read(&mut io::repeat(piece + 1), staging);
                writer.write(u64::from(piece) * 8192, 8192 - usize::from(piece), fill).unwrap();
            }
            writer.finish().unwrap();
            let mut content = vec![0; 8 * 8192];
            file.read_exact_at(&mut content, 0).unwrap();
            for (piece, found) in (0..8_u8).zip(content.chunks(8192)) {
                let (data, padding) = found.split_at(8192 - usize::from(piece));
                assert!(data.iter().all(|&byte| byte == piece + 1) && padding.iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn a_failed_write_is_reported() {
        let file = File::options().write(true).open("/dev/full").unwrap();
        let mut writer = BulkWriter::new(&file, BLOCK_BYTES, 2).unwrap();
        let error = writer.write(0, 1, |_| Ok(())).and_then(|()| writer.finish()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}
