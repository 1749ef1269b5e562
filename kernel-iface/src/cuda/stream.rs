//! Streams, and events that another process can record.

use std::ffi::c_char;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::{Gpu, Handle, Region, Result, byte, call, check};

pub type EventHandle = [u8; 64];

#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// With the handle by which other processes open it.
    pub fn shared(gpu: &Gpu) -> Result<(Self, EventHandle)> {
        let flags =
            CUevent_flags::CU_EVENT_INTERPROCESS as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let (mut handle, mut shared) = (null_mut(), sys::CUipcEventHandle { reserved: [0; 64] });
        // SAFETY: the context is current, and each pointer is to a live handle.
        gpu.enter(|| unsafe {
            call!(cuEventCreate(&raw mut handle, flags))?;
            let event = Self { gpu: gpu.clone(), handle: Handle(handle) };
            call!(cuIpcGetEventHandle(&raw mut shared, handle))?;
            Ok((event, shared.reserved.map(byte)))
        })
    }

    pub fn open(gpu: &Gpu, shared: EventHandle) -> Result<Self> {
        let reserved = shared.map(|byte| c_char::from_ne_bytes([byte]));
        let mut handle = null_mut();
        // SAFETY: the context is current, the pointer is to a live handle, and the driver checks `shared`.
        gpu.enter(|| unsafe {
            call!(cuIpcOpenEventHandle(&raw mut handle, sys::CUipcEventHandle { reserved }))
        })?;
        Ok(Self { gpu: gpu.clone(), handle: Handle(handle) })
    }

    /// Also true of an event that was never recorded.
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event lives, and its context is current.
        self.gpu.enter(|| is_done("cuEventQuery", unsafe { sys::cuEventQuery(self.handle.0) }))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps what a record in flight still needs.
        let _ = self.gpu.enter(|| unsafe { call!(cuEventDestroy_v2(self.handle.0)) });
    }
}

fn is_done(call: &str, result: CUresult) -> Result<bool> {
    if result == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(call, result).map(|()| true) }
}

#[derive(Debug)]
pub struct Stream {
    pub(super) gpu: Gpu,
    pub(super) handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is current, and the pointer is to a live handle.
        gpu.enter(|| unsafe { call!(cuStreamCreate(&raw mut handle, flags)) })?;
        Ok(Self { gpu: gpu.clone(), handle: Handle(handle) })
    }

    /// The `CUstream`.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.handle.0.cast()
    }

    /// After the work so far, records `event` and then writes `sequence`. So whoever sees the number knows that
    /// the event was recorded, and that its state means something.
    pub fn signal(&self, event: &Event, region: &Region, offset: usize, sequence: u64) -> Result<()> {
        let (stream, address) = (self.handle.0, region.address(offset, size_of::<u64>()));
        // SAFETY: the stream and the event live, and the address is the region's.
        self.gpu.enter(|| unsafe {
            call!(cuEventRecord(event.handle.0, stream))?;
            call!(cuStreamWriteValue64_v2(stream, address, sequence, 0))
        })
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives, and its context is current.
        self.gpu.enter(|| is_done("cuStreamQuery", unsafe { sys::cuStreamQuery(self.handle.0) }))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives, and its context is current.
        self.gpu.enter(|| unsafe { call!(cuStreamSynchronize(self.handle.0)) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver lets its work finish.
        let _ = self.gpu.enter(|| unsafe { call!(cuStreamDestroy_v2(self.handle.0)) });
    }
}
