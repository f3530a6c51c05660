//! Matches a process's device numbers to GPUs, and NVML's pids to processes.

use super::capture::Capture;
use super::processes::Tracked;
use crate::discover::procfs;
use crate::gpus::Identity;
use ingcap::{Event, GpuSample, Note};
use std::io;

/// The UUID of each of a process's device numbers, by CUDA's rules.
pub fn visible(process: &Tracked, gpus: &[Identity]) -> Vec<String> {
    let setting = process.variable("CUDA_VISIBLE_DEVICES");
    let by_open_files = among_open(gpus, &process.open_gpu_minors, setting);
    by_open_files.unwrap_or_else(|| select(gpus, &process.gpu_minors, setting))
}

/// CUDA counts only the GPUs that it can open. It keeps either all of those open, or only the ones
/// that the setting chose. None if the open files fit neither.
fn among_open(gpus: &[Identity], open: &[u32], setting: Option<&str>) -> Option<Vec<String>> {
    if open.is_empty() {
        return None;
    }
    let chosen = select(gpus, open, setting);
    let Some(entries) = setting.map(|it| it.split(',').map(str::trim)) else { return Some(chosen) };
    let indices = Vec::from_iter(entries.map_while(|entry| entry.parse::<usize>().ok()));
    if chosen.len() >= indices.len() {
        return Some(chosen);
    }
    let only_chosen = select(gpus, open, None);
    let place = |index: &usize| indices.iter().filter(|other| *other < index).count();
    (only_chosen.len() == indices.len())
        .then(|| indices.iter().map(|index| only_chosen[place(index)].clone()).collect())
}

fn select(gpus: &[Identity], minors: &[u32], setting: Option<&str>) -> Vec<String> {
    // A container has device files only for its own GPUs.
    let is_present =
        |gpu: &&Identity| minors.is_empty() || gpu.minor.is_none_or(|it| minors.contains(&it));
    let present: Vec<_> = gpus.iter().filter(is_present).map(|it| it.gpu.uuid.clone()).collect();
    let Some(setting) = setting else { return present };
    // CUDA ignores everything from the first entry that names no device.
    let chosen =
        setting.split(',').map(str::trim).map_while(|entry| match entry.parse::<usize>() {
            Ok(index) => present.get(index).cloned(),
            Err(_) if entry.starts_with("MIG-") => Some(entry.into()),
            Err(_) => present
                .iter()
                .find(|uuid| entry.starts_with("GPU-") && uuid.starts_with(entry))
                .cloned(),
        });
    chosen.collect()
}

impl Capture {
    pub(super) fn device_used(&mut self, event: &Event) {
        if let Some((process, device)) = self.processes.get_mut(&event.pid).zip(event.device) {
            process.devices_used.entry(device).or_insert(event.time_ns);
        }
    }

    pub fn gpus_found(&mut self, time: u64, gpus: Vec<Identity>) -> io::Result<()> {
        for identity in &gpus {
            self.note(time, Note::Gpu(identity.gpu.clone()))?;
        }
        let active = self.processes.iter().filter(|(_, process)| process.has_events);
        for pid in Vec::from_iter(active.map(|(pid, _)| *pid)) {
            self.update(time, pid, |process| process.note.devices = visible(process, &gpus))?;
        }
        self.gpus = gpus;
        Ok(())
    }

    pub fn gpu_sample(&mut self, time: u64, mut sample: GpuSample) -> io::Result<()> {
        // Some drivers give the host's pids even to a container, and others translate them.
        let on_host = procfs::in_host_pid_namespace();
        for user in &mut sample.users {
            let on_gpu = || self.processes.values().filter(|process| !process.libraries.is_empty());
            let known = on_gpu().find(|process| !on_host && process.host_pid == user.pid);
            if let Some(process) = known.or_else(|| on_gpu().find(|it| it.note.pid == user.pid)) {
                (user.pid, user.name, user.matched) =
                    (process.note.pid, process.note.name.clone(), true);
            } else if on_host {
                (user.name, user.matched) = (procfs::name(user.pid), true);
            }
        }
        sample.began_ns = self.time(sample.began_ns);
        self.samples.insert(sample.uuid.clone(), sample.clone());
        self.correct_devices(time, &sample)?;
        self.note(time, Note::GpuSample(sample))
    }

    /// CUDA numbers unequal GPUs fastest first, which cannot be known from outside. Where NVML shows
    /// a process with one device on another GPU than was worked out, NVML is right.
    fn correct_devices(&mut self, time: u64, sample: &GpuSample) -> io::Result<()> {
        for user in sample.users.iter().filter(|user| user.matched) {
            let Some(process) = self.processes.get(&user.pid) else { continue };
            let [(&device, &since)] = Vec::from_iter(&process.devices_used)[..] else { continue };
            let lists_it =
                |other: &&GpuSample| other.users.iter().any(|it| it.matched && it.pid == user.pid);
            let device = usize::from(device);
            let is_mig =
                process.note.devices.get(device).is_some_and(|uuid| uuid.starts_with("MIG-"));
            if since < sample.began_ns
                && !is_mig
                && self.samples.values().filter(lists_it).count() == 1
            {
                self.update(time, user.pid, |process| {
                    let devices = &mut process.note.devices;
                    devices.resize(devices.len().max(device + 1), String::new());
                    match devices.iter().position(|uuid| *uuid == sample.uuid) {
                        Some(wrong) => devices.swap(wrong, device),
                        None => devices[device] = sample.uuid.clone(),
                    }
                })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_cuda_visible_devices() {
        let gpus = [("GPU-aa", 2), ("GPU-bb", 0), ("GPU-cc", 1)].map(|(uuid, minor)| Identity {
            gpu: ingcap::Gpu { uuid: uuid.into(), ..Default::default() },
            minor: Some(minor),
        });
        let chosen = |minors, setting| select(&gpus, minors, setting).join(" ");
        assert_eq!(chosen(&[], None), "GPU-aa GPU-bb GPU-cc");
        assert_eq!(chosen(&[], Some("2, 0")), "GPU-cc GPU-aa");
        assert_eq!(chosen(&[], Some("GPU-b,-1,0")), "GPU-bb");
        assert_eq!(chosen(&[], Some("")), "");
        assert_eq!(chosen(&[0, 1], Some("1")), "GPU-cc", "in a container with two of the three");

        let by_open = |open, setting| among_open(&gpus, open, setting).map(|it| it.join(" "));
        assert_eq!(by_open(&[1, 0], None).unwrap(), "GPU-bb GPU-cc");
        assert_eq!(by_open(&[1, 0], Some("0,1")).unwrap(), "GPU-bb GPU-cc");
        assert_eq!(by_open(&[1, 0], Some("1")).unwrap(), "GPU-cc");
        assert_eq!(by_open(&[1, 2], Some("2,0")).unwrap(), "GPU-cc GPU-aa", "only those are open");
        assert_eq!((by_open(&[], Some("0")), by_open(&[1], Some("0,1"))), (None, None));
    }
}
