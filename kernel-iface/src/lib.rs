//! Safe wrappers for the kernel interfaces that smpdc uses. Every `unsafe` line of the project is here.

#![allow(unsafe_code)]

pub mod aligned;
pub mod bulk_writer;
#[cfg(feature = "daemon")]
pub mod children;
pub mod cpu_mask;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod descriptors;
pub mod engine;
pub mod log_file;
pub mod mapping;
#[cfg(feature = "daemon")]
pub mod memory;
pub mod partition;
pub mod polling;
#[cfg(feature = "daemon")]
pub mod pool;
pub mod privileges;
#[cfg(feature = "daemon")]
pub mod process;
pub mod signals;
pub mod sole_opener;
pub mod thread_user;
