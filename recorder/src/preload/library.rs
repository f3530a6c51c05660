//! Puts the library where the loader can map it, and nobody else can read or replace it.
//!
//! The file stays after the recording. A process that the job leaves behind still names it in
//! `LD_PRELOAD`, so deleting it would make the loader complain, and free its path for another user.

use crate::job::{Environment, Owner};
use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Uid;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const NAME_START: &str = "libingero-preload-";
const SEPARATORS: &[u8] = b": ";
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// The home folder comes first, since a cluster's other nodes, which srun hands the job's
/// environment to, have it too.
fn candidates(environment: &Environment) -> Vec<PathBuf> {
    let folder = |name: &str| Some(PathBuf::from(environment.get(OsStr::new(name))?));
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
    cache.into_iter().chain(folder("TMPDIR")).chain(usual).filter(|it| it.is_absolute()).collect()
}

fn make_private_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Whoever can rename a folder on the way can replace the library.
fn require_safe_way(folder: &Path, user: u32) -> Result<()> {
    // In a user namespace, what belongs to the real root shows as some other user's.
    let root = fs::metadata("/")?.uid();
    for step in folder.ancestors() {
        let state = fs::metadata(step)?;
        let is_sticky = state.mode() & libc::S_ISVTX != 0;
        ensure!([0, root, user].contains(&state.uid()), "{} is another user's", step.display());
        ensure!(
            is_sticky || state.mode() & WRITABLE_BY_OTHERS == 0,
            "others may write to {}",
            step.display()
        );
    }
    Ok(())
}

fn write_once(path: &Path) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == LIBRARY) {
        return Ok(());
    }
    // Other recorders may be doing the same, and their jobs may have the old file mapped.
    let draft = path.with_extension(format!("{:x}", RandomState::new().hash_one(0)));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o500).open(&draft)?;
    let written = file.write_all(LIBRARY).and_then(|()| file.sync_all());
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

fn install_under(base: &Path, user: u32) -> Result<PathBuf> {
    make_private_folder(base)?;
    let base = base.canonicalize()?;
    let is_special = |byte: &u8| SEPARATORS.contains(byte) || *byte == b'$';
    ensure!(!base.as_os_str().as_bytes().iter().any(is_special), "LD_PRELOAD cannot name it");
    ensure!(!statvfs(&base)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    require_safe_way(&base, user)?;

    let folder = base.join(format!("ingero-{user}"));
    make_private_folder(&folder)?;
    let state = fs::symlink_metadata(&folder)?;
    if !state.is_dir() || state.uid() != user || state.mode() & 0o077 != 0 {
        bail!("{} is not a private folder of this user's", folder.display());
    }
    let version = rustc_hash::FxBuildHasher.hash_one(LIBRARY);
    let path = folder.join(format!("{NAME_START}{version:016x}.so"));
    write_once(&path)?;
    Ok(path)
}

fn install_in_first(bases: &[PathBuf], user: u32) -> Result<PathBuf> {
    let mut reasons = String::new();
    for base in bases {
        match install_under(base, user) {
            Ok(path) => return Ok(path),
            Err(error) => reasons += &format!("\n    {}: {error}", base.display()),
        }
    }
    Err(anyhow!(
        "found no place for the preload library. Set XDG_CACHE_HOME to a folder of your own that \
         programs may run from. These were tried:{reasons}"
    ))
}

/// Gives the library's path. `environment` is the job's.
pub fn install(owner: Option<&Owner>, environment: &Environment) -> Result<PathBuf> {
    let bases = candidates(environment);
    match owner {
        Some(owner) => owner.with_file_identity(|| install_in_first(&bases, owner.uid)),
        None => install_in_first(&bases, Uid::effective().as_raw()),
    }
}

/// The job's `LD_PRELOAD`. Ours goes last, since sanitizers insist on being first, and replaces that
/// of a recorder around this one.
pub fn added_to(others: Option<&OsStr>, library: &Path) -> OsString {
    let is_ours = |entry: &[u8]| {
        let name = Path::new(OsStr::from_bytes(entry)).file_name();
        name.is_some_and(|name| name.as_bytes().starts_with(NAME_START.as_bytes()))
    };
    let entries = others.unwrap_or_default().as_bytes().split(|byte| SEPARATORS.contains(byte));
    let kept = entries.filter(|entry| !entry.is_empty() && !is_ours(entry));
    OsString::from_vec(Vec::from_iter(kept.chain([library.as_os_str().as_bytes()])).join(&b':'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn places_that_others_could_tamper_with_are_passed_over() {
        let (top, user) = (tempfile::tempdir().unwrap(), Uid::effective().as_raw());
        let bases =
            ["open", "planted", "linked", "two words", "good"].map(|it| top.path().join(it));
        let make = |path: &Path, mode| {
            fs::create_dir(path).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        };
        fs::set_permissions(top.path(), fs::Permissions::from_mode(0o700)).unwrap();
        make(&bases[0], 0o777);
        make(&bases[1], 0o700);
        make(&bases[1].join(format!("ingero-{user}")), 0o755);
        make(&bases[2], 0o700);
        std::os::unix::fs::symlink(top.path(), bases[2].join(format!("ingero-{user}"))).unwrap();

        let path = install_in_first(&bases, user).unwrap();
        assert!(path.starts_with(bases[4].canonicalize().unwrap()));
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o500);
        let refusal = install_in_first(&bases[..4], user).unwrap_err().to_string();
        assert!(refusal.contains("others may write") && refusal.contains("not a private folder"));

        fs::remove_file(&path).unwrap();
        fs::write(&path, "cut short").unwrap();
        assert!(fs::read(install_in_first(&bases, user).unwrap()).unwrap() == LIBRARY);
    }

    #[test]
    fn other_preloads_stay_first_and_an_outer_recorders_goes() {
        let list = |others: Option<&str>| added_to(others.map(OsStr::new), Path::new("/ours.so"));
        assert_eq!(list(None), "/ours.so");
        assert_eq!(list(Some("a.so /b.so::/c/libingero-preload-1.so")), "a.so:/b.so:/ours.so");
    }

    #[test]
    fn the_library_needs_nothing_newer_than_glibc_2_17() {
        let names = LIBRARY.split(|&byte| byte == 0).filter_map(|it| it.strip_prefix(b"GLIBC_"));
        let minor = |name: &[u8]| str::from_utf8(name).ok()?.split('.').nth(1)?.parse::<u32>().ok();
        let minors = Vec::from_iter(names.map(minor));
        assert!(minors.contains(&Some(17)), "{minors:?}");
        assert!(minors.iter().all(|minor| minor.is_some_and(|it| it <= 17)), "{minors:?}");
    }
}
