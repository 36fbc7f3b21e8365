//! All the code that relies on the private layouts of CPython or of torch. A wrong layout crashes,
//! so each part is used only on the versions that it names. `tests/memcheck.sh` runs it under
//! Valgrind.

pub mod dispatcher;
pub mod frames;
pub mod library_frames;
