//! The user on whose behalf the recorder runs, and the environment that sudo took from them.

use crate::discover::procfs;
use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Uid, User, getgrouplist, setfsgid, setfsuid, setgroups};
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// What sudo sets for root. The job gets the caller's own values.
const SET_BY_SUDO: [&str; 7] = ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TERM", "USER"];

pub type Environment = BTreeMap<OsString, OsString>;

#[derive(Debug, Clone)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    account: Option<User>,
}

impl Owner {
    /// None if it is the recorder's own user.
    pub fn find(chosen: Option<&str>) -> Result<Option<Self>> {
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let by_uid = |uid| User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let (uid, gid, account) = match chosen {
            Some(name) => {
                let account =
                    User::from_name(name).ok().flatten().or_else(|| by_uid(name.parse().ok()?));
                let ids = account.as_ref().map(|user| (user.uid.as_raw(), user.gid.as_raw()));
                let ids = ids.or(name.parse().ok().map(|uid| (uid, uid)));
                let (uid, gid) = ids.with_context(|| format!("there is no user {name}"))?;
                (uid, gid, account)
            }
            None => match number("SUDO_UID")
                .zip(number("SUDO_GID"))
                .filter(|_| Uid::effective().is_root())
            {
                Some((uid, gid)) => (uid, gid, by_uid(uid)),
                None => return Ok(None),
            },
        };
        if uid == Uid::effective().as_raw() {
            return Ok(None);
        }
        if !Uid::effective().is_root() {
            bail!("only root can record on behalf of another user");
        }
        let gid = Gid::from_raw(gid);
        let name = account.as_ref().and_then(|user| CString::new(user.name.as_str()).ok());
        let groups = name.and_then(|name| getgrouplist(&name, gid).ok()).unwrap_or(vec![gid]);
        // Lets the capture be created wherever one of the owner's groups may write.
        let _ = setgroups(&groups);
        Ok(Some(Self {
            uid,
            gid: gid.as_raw(),
            groups: groups.iter().map(|it| it.as_raw()).collect(),
            account,
        }))
    }

    /// Runs `action` with the owner's rights to files, on this thread only.
    pub fn with_file_identity<T>(&self, action: impl FnOnce() -> T) -> T {
        let (gid, uid) = (setfsgid(Gid::from_raw(self.gid)), setfsuid(Uid::from_raw(self.uid)));
        let outcome = action();
        setfsuid(uid);
        setfsgid(gid);
        outcome
    }
}

pub(super) fn is_sudo(pid: u32) -> bool {
    matches!(procfs::name(pid).as_str(), "sudo" | "sudo-rs")
}

/// The environment that the sudo which started the recorder was itself started with. The kernel's
/// copy still has PATH, VIRTUAL_ENV, LD_LIBRARY_PATH and all else that sudo drops.
fn before_sudo() -> Option<Environment> {
    let sudo = Some(std::os::unix::process::parent_id()).filter(|&parent| is_sudo(parent))?;
    let block = std::fs::read(format!("/proc/{sudo}/environ")).ok()?;
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    };
    Some(block.split(|&byte| byte == 0).filter_map(variable).collect())
}

/// The environment that the job would have had without the recorder.
pub fn environment(owner: Option<&Owner>) -> Environment {
    let mut environment: BTreeMap<_, _> = std::env::vars_os().collect();
    let original = before_sudo();
    if owner.is_some() || original.is_some() {
        environment.retain(|name, _| !name.as_bytes().starts_with(b"SUDO_"));
    }
    let sudo_uid = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    let is_caller = sudo_uid == Some(owner.map_or(0, |owner| owner.uid));
    if let Some(mut original) = original.filter(|_| is_caller) {
        // What remains was kept by sudo, or was given on its command line.
        environment.retain(|name, _| !SET_BY_SUDO.iter().any(|set| name == set));
        original.append(&mut environment);
        return original;
    }
    if let Some(account) = owner.and_then(|owner| owner.account.as_ref()) {
        environment.insert("HOME".into(), account.dir.clone().into());
        environment
            .extend(["USER", "LOGNAME"].map(|name| (name.into(), account.name.clone().into())));
    }
    environment
}
