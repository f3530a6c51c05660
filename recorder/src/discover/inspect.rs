//! One look at a process: what has it loaded that is not probed yet?

use super::procfs::{self, Mapping};
use super::python::{self, Layout};
use super::{Options, View, cuda, torch};
use crate::cli::Level;
use crate::drain::{Details, Environ, Mailbox, Message};
use crate::kernel::{Link, Point, Probes, Release};
use crate::status;
use anyhow::{Result, bail};
use ingcap::{Coverage, Missing, Note};
use ingero_probes as abi;
use rustc_hash::FxHashMap;
use std::fs::File;

/// Real jobs load under ten. Each costs the recorder descriptors, so a job may not choose how many.
const MAX_LIBRARIES: usize = 32;
/// Looks, a second apart, at an interpreter that the loader has yet to relocate.
const MAX_RETRIES: u32 = 5;

fn is_core(name: &str) -> bool {
    name.starts_with("libc10.so") || name.starts_with("libc10-")
}

/// The probe for PyTorch's running totals, which is attached only now and then.
pub struct Totals {
    pub file: File,
    pub point: Point,
    pub links: Vec<Link>,
}

/// A process that has been looked at.
#[derive(Default)]
pub struct Target {
    /// By file. They outlive an exec, and fire again if the new program loads the same file.
    links: FxHashMap<(String, u64), Vec<Link>>,
    pub totals: Option<Totals>,
    program: Program,
}

/// What an exec makes void.
#[derive(Default)]
struct Program {
    identity: u64,
    /// The version, and the layout if frames are walked.
    python: Option<(String, Option<Layout>)>,
    python_retries: u32,
    environ: Option<u64>,
    said: Vec<String>,
}

impl Target {
    pub fn into_links(self) -> Vec<Link> {
        let totals = self.totals.into_iter().flat_map(|totals| totals.links);
        self.links.into_values().flatten().chain(totals).collect()
    }

    pub fn wants_another_look(&self) -> bool {
        self.program.python.is_none() && self.program.python_retries > 0
    }
}

pub struct Inspection<'a> {
    pub pid: u32,
    pub process: abi::Process,
    pub target: &'a mut Target,
    pub probes: &'a mut Probes,
    pub mailbox: &'a Mailbox,
    pub options: Options,
    pub is_paused: bool,
}

/// Probes that are ready to attach to a file.
struct Plan {
    mapping: Mapping,
    file: File,
    points: Vec<Point>,
    /// What goes unseen if they fail.
    shows: Missing,
}

impl Inspection<'_> {
    pub fn run(mut self) {
        let pid = self.pid;
        if self.target.program.identity != self.process.identity {
            self.target.program = Program { identity: self.process.identity, ..Program::default() };
        }
        let mappings = procfs::mappings(pid);
        let refused =
            mappings.as_ref().is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied);
        let mappings = mappings.unwrap_or_default();
        let allocator = mappings.iter().find(|it| torch::is_allocator(it.name()));
        let libraries: Vec<_> = mappings.iter().filter(|it| cuda::is_library(it.name())).collect();
        let uses_gpu = allocator.is_some() || !libraries.is_empty();

        let mut gaps = Vec::new();
        if refused {
            gaps.push((
                Missing::Calls,
                "It could not be probed: the recorder lacks CAP_SYS_PTRACE.".into(),
            ));
        }
        if uses_gpu && self.process.flags & abi::PROCESS_LATE != 0 {
            let detail = "Recording began after this process did, so older blocks, their call \
                          sites and earlier changes of settings are unknown.";
            gaps.push((Missing::Start, detail.into()));
        }
        if uses_gpu && self.target.program.python.is_none() {
            self.find_python(&mappings, &mut gaps);
        }
        if uses_gpu && self.target.program.environ.is_none() {
            self.target.program.environ = python::environ(pid, &mappings);
        }
        let mut plans = Vec::new();
        for mapping in libraries {
            match self.plan_calls(mapping) {
                Ok(plan) => plans.extend(plan),
                Err(error) => gaps.push(unprobed(Missing::Calls, mapping, &error)),
            }
        }
        let mut view = View::default();
        if let Some(allocator) = allocator
            && let Some(core) = mappings.iter().find(|it| is_core(it.name()))
        {
            match self.plan_torch(allocator, core, &mut plans, &mut gaps) {
                Ok(found) => view = found,
                Err(error) => gaps.push(unprobed(Missing::Tensors, allocator, &error)),
            }
        }

        // A process is described before its probes can fire.
        let (python, layout) = self.target.program.python.clone().unwrap_or_default();
        let minor = python.split('.').nth(1).and_then(|minor| minor.parse().ok());
        self.mailbox.send(Message::Details(Box::new(Details {
            process: ingcap::Process {
                pid,
                parent: procfs::parent(pid).unwrap_or(0),
                identity: self.process.identity,
                name: procfs::name(pid),
                command: procfs::command(pid),
                environment: procfs::first_environment(pid),
                container: procfs::container(pid),
                python,
                torch: allocator
                    .and_then(|it| torch::version(pid, &it.path, minor))
                    .unwrap_or_default(),
                backend: if allocator.is_some() { "native".into() } else { String::new() },
                devices: Vec::new(),
            },
            host_pid: self.process.host_pid,
            gpu_minors: procfs::gpu_minors(pid),
            environ: self.target.program.environ.map_or(Environ::Unknown, Environ::At),
            layout,
            view,
            mappings: mappings.clone(),
        })));
        let is_new = plans.iter().any(|plan| !self.is_probed(&plan.mapping));
        if is_new && !self.is_paused && self.process.flags & abi::PROCESS_LATE == 0 {
            let detail = "The process ran on while probes were attached, so anything that it \
                          allocated just as it loaded a GPU library may be missing.";
            gaps.push((Missing::Other, detail.into()));
        }
        for plan in plans {
            if let Err(error) = self.attach(&plan.mapping, &plan.file, &plan.points) {
                gaps.push(unprobed(plan.shows, &plan.mapping, &error));
            }
        }
        self.report(gaps);
    }

    fn is_probed(&self, mapping: &Mapping) -> bool {
        self.target.links.contains_key(&mapping.file)
    }

    fn attach(&mut self, mapping: &Mapping, file: &File, points: &[Point]) -> Result<()> {
        if self.is_probed(mapping) {
            return Ok(());
        }
        if self.target.links.len() >= MAX_LIBRARIES {
            bail!("the process has more than {MAX_LIBRARIES} GPU libraries");
        }
        let links = self.probes.attach(self.pid, file, points)?;
        self.target.links.insert(mapping.file.clone(), links);
        Ok(())
    }

    fn report(&mut self, gaps: Vec<(Missing, String)>) {
        // Nothing is missing from a process that failed to be probed because it has ended.
        if procfs::mappings(self.pid).is_ok_and(|mappings| mappings.is_empty())
            || procfs::parent(self.pid).is_none()
        {
            return;
        }
        for (missing, detail) in gaps {
            let said = &mut self.target.program.said;
            if said.contains(&detail) || said.len() >= MAX_LIBRARIES {
                continue;
            }
            said.push(detail.clone());
            status::say_gap(self.pid, missing, &detail);
            self.mailbox.send(Message::Note(Note::Coverage(Coverage {
                pid: self.pid,
                missing,
                detail,
            })));
        }
    }

    fn find_python(&mut self, mappings: &[Mapping], gaps: &mut Vec<(Missing, String)>) {
        let Some(python) = python::find(self.pid, mappings) else { return };
        if !self.options.stacks {
            self.target.program.python = Some((python.version, None));
            return;
        }
        let walker = match python.walker {
            Ok(walker)
                if walker.code_freed.is_none()
                    && self.target.program.python_retries < MAX_RETRIES =>
            {
                self.target.program.python_retries += 1;
                return;
            }
            other => other.map_err(anyhow::Error::msg),
        };
        let layout = walker.and_then(|walker| {
            // Without this probe, a reused address would pass for the function that had it before.
            let Some(code_freed) = walker.code_freed else { bail!("its memory cannot be read") };
            self.attach(&walker.mapping, &walker.file, &[code_freed])?;
            self.probes.interpreters.insert(self.pid, walker.interpreter, 0)?;
            Ok(walker.layout)
        });
        if let Err(error) = &layout {
            let detail = python::without_stacks(&python.version, &format!("{error:#}"));
            gaps.push((Missing::Stacks, detail));
        }
        self.target.program.python = Some((python.version, layout.ok()));
    }

    fn plan_calls(&self, mapping: &Mapping) -> Result<Option<Plan>> {
        if self.is_probed(mapping) {
            return Ok(None);
        }
        let release = Release::running();
        let has = |field, test: fn(&str) -> bool| {
            procfs::status_field(self.pid, field).is_some_and(|it| test(&it))
        };
        if !self.probes.return_probes_survive_seccomp && has("Seccomp", |mode| mode != "0") {
            bail!("on this kernel, return probes can crash a process that runs under seccomp");
        }
        if release.shadow_stacks_break_return_probes()
            && has("x86_Thread_features", |it| it.contains("shstk"))
        {
            bail!("on this kernel, return probes would crash a process that has a shadow stack");
        }
        let file = mapping.open(self.pid)?;
        let economy = cuda::Economy {
            few_probes: self.probes.attaches_singly(),
            few_hits: self.options.level == Level::Driver,
        };
        let points = cuda::points(&file, economy)?;
        if points.is_empty() {
            bail!("it exports none of CUDA's memory calls");
        }
        Ok(Some(Plan { mapping: mapping.clone(), file, points, shows: Missing::Calls }))
    }

    fn plan_torch(
        &mut self,
        allocator_mapping: &Mapping,
        core_mapping: &Mapping,
        plans: &mut Vec<Plan>,
        gaps: &mut Vec<(Missing, String)>,
    ) -> Result<View> {
        let (allocator_file, core_file) =
            (allocator_mapping.open(self.pid)?, core_mapping.open(self.pid)?);
        let (allocator, core) = (torch::allocator(&allocator_file)?, torch::core(&core_file)?);
        let (mut allocator_points, mut core_points) = (allocator.setup, core.setup);
        if !allocator.shares_settings {
            core_points.clear();
        }
        let view =
            if self.options.level == Level::Tensor { allocator.view } else { View::default() };
        let is_stripped = view == View::Stripped;
        if self.options.level == Level::Tensor {
            allocator_points.extend(allocator.trace);
            let point = |offset, probe| Point { offset, probe, detail: is_stripped.into() };
            core_points.extend(core.usage_oom.map(|offset| point(offset, abi::PROBE_USAGE_OOM)));
            match core.usage.map(|offset| point(offset, abi::PROBE_USAGE)) {
                Some(point) if is_stripped => core_points.push(point),
                None if is_stripped => bail!("it has neither symbols nor the profiler's hooks"),
                Some(point) if !self.is_probed(core_mapping) => {
                    self.target.totals =
                        Some(Totals { file: core_file.try_clone()?, point, links: Vec::new() });
                }
                _ => {}
            }
        }
        if is_stripped {
            gaps.push((Missing::Pools, torch::seen_through_profiler(torch::STRIPPED)));
        }
        let shows = Missing::Tensors;
        plans.push(Plan {
            mapping: core_mapping.clone(),
            file: core_file,
            points: core_points,
            shows,
        });
        plans.push(Plan {
            mapping: allocator_mapping.clone(),
            file: allocator_file,
            points: allocator_points,
            shows,
        });
        Ok(view)
    }
}

fn unprobed(missing: Missing, mapping: &Mapping, error: &anyhow::Error) -> (Missing, String) {
    let what = if missing == Missing::Calls { "calls" } else { "tensors" };
    (missing, format!("The {what} of {} were not recorded: {error:#}.", mapping.name()))
}
