//! Tests of the real binary, from outside. They are one program, because each would cost a link.

pub mod harness;
pub mod powercut;
