//! Who may read a file.

use std::path::Path;

/// The permission bits that a copy of `file` may have at `copy`, so that no one gains access. The
/// owner keeps all.
#[cfg(unix)]
pub fn readers_of(file: &Path, copy: &Path) -> u32 {
    use std::os::unix::fs::MetadataExt;

    let group = copy.metadata().map(|copy| copy.gid()).ok();
    let allowed = |path: &Path, bit: u32| {
        let Ok(found) = path.metadata() else {
            return 0o700;
        };
        let has = |shift: u32| found.mode() >> shift & bit != 0;
        match () {
            () if has(0) => 0o777,
            () if has(3) && Some(found.gid()) == group => 0o770,
            () => 0o700,
        }
    };
    let (file, copy) = (
        file.canonicalize().unwrap_or(file.into()),
        copy.canonicalize().unwrap_or(copy.into()),
    );
    // A folder that holds both guards both alike.
    let folders = file
        .ancestors()
        .skip(1)
        .take_while(|folder| !copy.starts_with(folder));
    folders.fold(allowed(&file, 0o4), |mode, folder| {
        mode & allowed(folder, 0o1)
    })
}

/// Elsewhere a file has no such bits.
#[cfg(not(unix))]
pub fn readers_of(_: &Path, _: &Path) -> u32 {
    0o777
}
