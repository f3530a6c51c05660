//! The tracepoints. Some run at each system call or task switch of every process on the node, so
//! those are attached only while there is a process to watch.

use anyhow::{Context, Result};
use aya::programs::BtfTracePoint;
use aya::programs::tp_btf::BtfTracePointLink;
use aya::{Btf, Ebpf};

/// A program, and its tracepoint.
type Hook = (&'static str, &'static str);

const OF_PROCESSES: [Hook; 3] = [
    ("on_exit", "sched_process_exit"),
    ("on_exec", "sched_process_exec"),
    ("on_fork", "sched_process_fork"),
];
const COSTLY: [Hook; 3] =
    [("on_syscall", "sys_exit"), ("on_switch", "sched_switch"), ("on_wakeup", "sched_wakeup")];
/// Notices a GPU library being loaded while the costly hooks are off.
const LOOKOUT: Hook = ("on_mapping", "vm_unmapped_area");

pub struct Hooks {
    costly: Vec<BtfTracePointLink>,
    lookout: Option<BtfTracePointLink>,
    has_lookout: bool,
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut BtfTracePoint> {
    Ok(ebpf.program_mut(name).with_context(|| format!("there is no probe {name}"))?.try_into()?)
}

fn load(ebpf: &mut Ebpf, btf: &Btf, (name, tracepoint): Hook) -> Result<()> {
    program(ebpf, name)?.load(tracepoint, btf).context(tracepoint)
}

fn attach(ebpf: &mut Ebpf, (name, tracepoint): Hook) -> Result<BtfTracePointLink> {
    let program = program(ebpf, name)?;
    let id = program.attach().context(tracepoint)?;
    Ok(program.take_link(id)?)
}

impl Hooks {
    /// Attaches all but the lookout.
    pub fn load(ebpf: &mut Ebpf, btf: &Btf) -> Result<Self> {
        for hook in OF_PROCESSES {
            load(ebpf, btf, hook)?;
            program(ebpf, hook.0)?.attach().context(hook.1)?;
        }
        COSTLY.into_iter().try_for_each(|hook| load(ebpf, btf, hook))?;
        let has_lookout = load(ebpf, btf, LOOKOUT).is_ok();
        let mut hooks = Self { costly: Vec::new(), lookout: None, has_lookout };
        hooks.watch(ebpf)?;
        Ok(hooks)
    }

    pub fn watch(&mut self, ebpf: &mut Ebpf) -> Result<()> {
        if self.costly.is_empty() {
            self.costly =
                COSTLY.into_iter().map(|hook| attach(ebpf, hook)).collect::<Result<_>>()?;
        }
        self.lookout = None;
        Ok(())
    }

    /// Leaves the node to the lookout. On a kernel that cannot have one, the costly hooks stay.
    pub fn rest(&mut self, ebpf: &mut Ebpf) {
        if self.has_lookout && self.lookout.is_none() {
            self.lookout = attach(ebpf, LOOKOUT).ok();
        }
        if self.lookout.is_some() {
            self.costly.clear();
        }
    }
}
