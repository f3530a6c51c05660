//! Notes to and from Cap'n Proto.

use crate::ingcap_capnp as wire;
use crate::note::*;
use crate::symbols::clip;

/// Longer lists are cut, so that one note cannot outgrow a chunk.
const MAX_LIST: usize = 256;

fn head<T>(items: &[T]) -> &[T] {
    &items[..items.len().min(MAX_LIST)]
}

fn write_texts(mut list: capnp::text_list::Builder, texts: &[String]) {
    for (index, text) in head(texts).iter().enumerate() {
        list.set(index as u32, clip(text));
    }
}

pub(crate) fn write(out: wire::note::Builder, note: &Note) {
    match note {
        Note::Capture(capture) => {
            let mut out = out.init_capture();
            out.set_source(capture.source as u16);
            out.set_started_unix_ns(capture.started_unix_ns);
            out.set_host(clip(&capture.host));
            out.set_kernel(clip(&capture.kernel));
            out.set_writer(clip(&capture.writer));
            out.set_cpus(capture.cpus);
        }
        Note::Process(process) => write_process(out.init_process(), process),
        Note::Exit(exit) => {
            let mut out = out.init_exit();
            out.set_pid(exit.pid);
            out.set_code(exit.code.unwrap_or(-1));
            out.set_signal(exit.signal.unwrap_or(-1));
            out.set_host_oom_kill(exit.host_oom_kill);
        }
        Note::Gpu(gpu) => {
            let mut out = out.init_gpu();
            out.set_uuid(clip(&gpu.uuid));
            out.set_index(gpu.index);
            out.set_name(clip(&gpu.name));
            out.set_total_bytes(gpu.total_bytes);
            out.set_driver(clip(&gpu.driver));
        }
        Note::GpuSample(sample) => {
            let mut out = out.init_gpu_sample();
            out.set_uuid(clip(&sample.uuid));
            out.set_began_ns(sample.began_ns);
            out.set_used_bytes(sample.used_bytes);
            out.set_free_bytes(sample.free_bytes);
            let users = head(&sample.users);
            let mut list = out.init_users(users.len() as u32);
            for (index, user) in users.iter().enumerate() {
                let mut out = list.reborrow().get(index as u32);
                out.set_pid(user.pid);
                out.set_name(clip(&user.name));
                out.set_bytes(user.bytes);
                out.set_matched(user.matched);
            }
        }
        Note::Settings(settings) => {
            let mut out = out.init_settings();
            out.set_pid(settings.pid);
            out.set_text(clip(&settings.text));
        }
        Note::MemoryCap(cap) => {
            let mut out = out.init_memory_cap();
            out.set_pid(cap.pid);
            out.set_device(cap.device);
            out.set_fraction(cap.fraction.unwrap_or(-1.0));
            out.set_bytes(cap.bytes.unwrap_or(0));
        }
        Note::Coverage(coverage) => {
            let mut out = out.init_coverage();
            out.set_pid(coverage.pid);
            out.set_missing(coverage.missing as u16);
            out.set_detail(clip(&coverage.detail));
        }
        Note::Lost(lost) => {
            let mut out = out.init_lost();
            out.set_events(lost.events);
            out.set_cause(clip(&lost.cause));
        }
        Note::CpuWait(wait) => {
            let mut out = out.init_cpu_wait();
            out.set_pid(wait.pid);
            out.set_tid(wait.tid);
            out.set_period_ns(wait.period_ns);
            out.set_waited_ns(wait.waited_ns);
            out.set_in_calls_ns(wait.in_calls_ns);
            out.set_waits(wait.waits);
            let rivals = head(&wait.rivals);
            let mut list = out.init_rivals(rivals.len() as u32);
            for (index, rival) in rivals.iter().enumerate() {
                let mut out = list.reborrow().get(index as u32);
                out.set_pid(rival.pid);
                out.set_parent(rival.parent);
                out.set_name(clip(&rival.name));
                out.set_ran_ns(rival.ran_ns);
            }
        }
        Note::Pressure(pressure) => {
            let mut out = out.init_pressure();
            out.set_period_ns(pressure.period_ns);
            out.set_cpu_some_ns(pressure.cpu_some_ns);
            out.set_memory_some_ns(pressure.memory_some_ns);
            out.set_memory_full_ns(pressure.memory_full_ns);
        }
    }
}

fn write_process(mut out: wire::process::Builder, process: &Process) {
    out.set_pid(process.pid);
    out.set_parent(process.parent);
    out.set_identity(process.identity);
    out.set_name(clip(&process.name));
    out.set_container(clip(&process.container));
    out.set_python(clip(&process.python));
    out.set_torch(clip(&process.torch));
    out.set_backend(clip(&process.backend));
    write_texts(out.reborrow().init_command(head(&process.command).len() as u32), &process.command);
    write_texts(out.reborrow().init_devices(head(&process.devices).len() as u32), &process.devices);
    let environment = head(&process.environment);
    let mut list = out.init_environment(environment.len() as u32);
    for (index, (name, value)) in environment.iter().enumerate() {
        let mut out = list.reborrow().get(index as u32);
        out.set_name(clip(name));
        out.set_value(clip(value));
    }
}

pub(crate) fn text(reader: capnp::Result<capnp::text::Reader>) -> capnp::Result<String> {
    Ok(clip(&String::from_utf8_lossy(reader?.as_bytes())).to_owned())
}

fn list<T, U>(
    items: impl IntoIterator<Item = T>,
    read: impl Fn(T) -> capnp::Result<U>,
) -> capnp::Result<Vec<U>> {
    items.into_iter().take(MAX_LIST).map(read).collect()
}

/// Gives `None` for a note that a later version added.
pub(crate) fn read(note: wire::note::Reader) -> capnp::Result<Option<Note>> {
    use wire::note::Which;
    let Ok(which) = note.which() else { return Ok(None) };
    Ok(Some(match which {
        Which::Unknown(()) => return Ok(None),
        Which::Capture(capture) => {
            let capture = capture?;
            let sources = [Source::Recorder, Source::Snapshot, Source::Synthetic];
            let source = sources.into_iter().find(|&s| s as u16 == capture.get_source());
            Note::Capture(Capture {
                source: source.unwrap_or_default(),
                started_unix_ns: capture.get_started_unix_ns(),
                host: text(capture.get_host())?,
                kernel: text(capture.get_kernel())?,
                writer: text(capture.get_writer())?,
                cpus: capture.get_cpus(),
            })
        }
        Which::Process(process) => Note::Process(read_process(process?)?),
        Which::Exit(exit) => {
            let exit = exit?;
            Note::Exit(Exit {
                pid: exit.get_pid(),
                code: Some(exit.get_code()).filter(|&code| code >= 0),
                signal: Some(exit.get_signal()).filter(|&signal| signal >= 0),
                host_oom_kill: exit.get_host_oom_kill(),
            })
        }
        Which::Gpu(gpu) => {
            let gpu = gpu?;
            Note::Gpu(Gpu {
                uuid: text(gpu.get_uuid())?,
                index: gpu.get_index(),
                name: text(gpu.get_name())?,
                total_bytes: gpu.get_total_bytes(),
                driver: text(gpu.get_driver())?,
            })
        }
        Which::GpuSample(sample) => {
            let sample = sample?;
            Note::GpuSample(GpuSample {
                uuid: text(sample.get_uuid())?,
                began_ns: sample.get_began_ns(),
                used_bytes: sample.get_used_bytes(),
                free_bytes: sample.get_free_bytes(),
                users: list(sample.get_users()?, |user| {
                    Ok(GpuUser {
                        pid: user.get_pid(),
                        name: text(user.get_name())?,
                        bytes: user.get_bytes(),
                        matched: user.get_matched(),
                    })
                })?,
            })
        }
        Which::Settings(settings) => {
            let settings = settings?;
            Note::Settings(Settings { pid: settings.get_pid(), text: text(settings.get_text())? })
        }
        Which::MemoryCap(cap) => {
            let cap = cap?;
            Note::MemoryCap(MemoryCap {
                pid: cap.get_pid(),
                device: cap.get_device(),
                fraction: Some(cap.get_fraction()).filter(|f| (0.0..=1.0).contains(f)),
                bytes: Some(cap.get_bytes()).filter(|&bytes| bytes > 0),
            })
        }
        Which::Coverage(coverage) => {
            let coverage = coverage?;
            Note::Coverage(Coverage {
                pid: coverage.get_pid(),
                missing: missing(coverage.get_missing()),
                detail: text(coverage.get_detail())?,
            })
        }
        Which::Lost(lost) => {
            let lost = lost?;
            Note::Lost(Lost { events: lost.get_events(), cause: text(lost.get_cause())? })
        }
        Which::CpuWait(wait) => {
            let wait = wait?;
            Note::CpuWait(CpuWait {
                pid: wait.get_pid(),
                tid: wait.get_tid(),
                period_ns: wait.get_period_ns(),
                waited_ns: wait.get_waited_ns(),
                in_calls_ns: wait.get_in_calls_ns(),
                waits: wait.get_waits(),
                rivals: list(wait.get_rivals()?, |rival| {
                    Ok(Rival {
                        pid: rival.get_pid(),
                        parent: rival.get_parent(),
                        name: text(rival.get_name())?,
                        ran_ns: rival.get_ran_ns(),
                    })
                })?,
            })
        }
        Which::Pressure(pressure) => {
            let pressure = pressure?;
            Note::Pressure(Pressure {
                period_ns: pressure.get_period_ns(),
                cpu_some_ns: pressure.get_cpu_some_ns(),
                memory_some_ns: pressure.get_memory_some_ns(),
                memory_full_ns: pressure.get_memory_full_ns(),
            })
        }
    }))
}

fn read_process(process: wire::process::Reader) -> capnp::Result<Process> {
    Ok(Process {
        pid: process.get_pid(),
        parent: process.get_parent(),
        identity: process.get_identity(),
        name: text(process.get_name())?,
        command: list(process.get_command()?, text)?,
        environment: list(process.get_environment()?, |variable| {
            Ok((text(variable.get_name())?, text(variable.get_value())?))
        })?,
        container: text(process.get_container())?,
        python: text(process.get_python())?,
        torch: text(process.get_torch())?,
        backend: text(process.get_backend())?,
        devices: list(process.get_devices()?, text)?,
    })
}

fn missing(code: u16) -> Missing {
    use Missing::*;
    [Start, Stacks, Tensors, Segments, Calls, GpuSamples, Pools, Times, Settings, Trace, Host]
        .into_iter()
        .find(|&missing| missing as u16 == code)
        .unwrap_or_default()
}
