//! Large direct writes, from staging that is filled while earlier writes are in flight.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use io_uring::{IoUring, opcode, types};

use crate::aligned::{AlignedBuffer, BLOCK_BYTES};

#[derive(Default)]
struct Slot {
    staging: AlignedBuffer,
    /// The offset that it is being written to.
    flight: Option<u64>,
}

pub struct BulkWriter<'a> {
    file: &'a File,
    /// Without one, each write blocks.
    ring: Option<IoUring>,
    slots: Vec<Slot>,
}

impl<'a> BulkWriter<'a> {
    /// `depth` pieces can be in flight. With a depth of 1, or no io_uring, it needs no ring.
    pub fn new(file: &'a File, depth: u8) -> Self {
        let ring = (depth > 1).then(|| IoUring::new(depth.into()).ok()).flatten();
        let slots = (0..if ring.is_some() { depth } else { 1 }).map(|_| Slot::default()).collect();
        Self { file, ring, slots }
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
        let slot = &mut self.slots[number];
        slot.staging.set_length(bytes.next_multiple_of(BLOCK_BYTES));
        let piece = &mut *slot.staging;
        piece[bytes..].fill(0);
        let filled = fill(&mut piece[..bytes])?;
        let Some(ring) = &mut self.ring else {
            return self.file.write_all_at(piece, offset).map(|()| filled);
        };

        let (fd, length) =
            (types::Fd(self.file.as_raw_fd()), u32::try_from(piece.len()).map_err(io::Error::other)?);
        let entry = opcode::Write::new(fd, piece.as_ptr(), length).offset(offset).build();
        // SAFETY: the slot is neither filled nor freed while it has a flight, and the file outlives `self`.
        unsafe { ring.submission().push(&entry.user_data(number as u64)) }.map_err(io::Error::other)?;
        slot.flight = Some(offset);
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
        let offset = slot.flight.take().expect("each flight lands once");
        let result = completion.result();
        let written = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        // The rest of a short write, from the start of the block in which it stopped.
        let done = written - written % BLOCK_BYTES;
        self.file.write_all_at(&slot.staging[done..], offset + done as u64)
    }
}

impl Drop for BulkWriter<'_> {
    fn drop(&mut self) {
        while let flights @ 1.. = self.flights() {
            if self.land_one().is_err() && self.flights() == flights {
                // The ring itself has failed, and the kernel may still read the staging.
                return std::mem::forget(std::mem::take(&mut self.slots));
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
            let mut writer = BulkWriter::new(&file, depth);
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
        let mut writer = BulkWriter::new(&file, 2);
        let error = writer.write(0, 1, |_| Ok(())).and_then(|()| writer.finish()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}
