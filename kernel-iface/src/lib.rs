//! Safe wrappers for the kernel interfaces that smpdc uses. Every `unsafe` line of the project is here.

#![allow(unsafe_code)]

pub mod aligned;
pub mod cpu_mask;
pub mod engine;
pub mod log_file;
pub mod partition;
pub mod process;
pub mod thread_user;
