//! Other ways to look at an aligned job. They are built when asked for, and change no verdict.

pub mod compare;
pub mod picture;
pub mod samples;
pub mod tables;
pub mod timeline;
